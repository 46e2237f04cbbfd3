//! [`Logs`] on Kafka: one [`Reader`] for all of an app's scans, which connects when it is first needed.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::Duration;

use litemap::LiteMap;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};

use super::AppPlan;
use crate::kafka::reader::{Fetched, ReadError, Reader, ReaderBuilder};
use crate::model::failure::Failure;
use crate::model::message::{Message, Offset, Topic, TopicPartition};
use crate::producer::{Logs, Pending, Scan, TopicLayout};

/// What the reader may fetch ahead, besides the app's memory budget.
const READ_AHEAD: usize = 32 << 20;
/// How often to ask whether open transactions have ended, and for how long before that is an error.
const RECHECK: Duration = Duration::from_millis(25);
const TIMEOUT: Duration = Duration::from_secs(10);

type Chunk = Result<Option<Vec<Message>>, Failure>;
type Turn = (Range<Offset>, mpsc::Sender<Chunk>);

enum Request {
    /// The offsets that open transactions hide.
    Unstable(TopicPartition, oneshot::Sender<Result<Range<Offset>, Failure>>),
    Scan(TopicPartition, Turn),
}

struct KafkaLogs {
    reader: ReaderBuilder,
    runtime: Handle,
    requests: OnceLock<Result<mpsc::UnboundedSender<Request>, Failure>>,
    #[cfg(feature = "admin")]
    layouts: Arc<layouts::Layouts>,
}

impl AppPlan {
    pub(crate) fn logs(&self, runtime: Handle) -> Arc<dyn Logs> {
        let (properties, tokens) = self.producer_cluster();
        Arc::new(KafkaLogs {
            #[cfg(feature = "admin")]
            layouts: Arc::new(layouts::Layouts::new(&properties, tokens.clone())),
            // A seek waits for the fetch that is in flight, and a scan never waits for new messages.
            reader: ReaderBuilder::new(properties, tokens).memory_budget(READ_AHEAD).kafka("fetch.wait.max.ms", 10),
            runtime,
            requests: OnceLock::new(),
        })
    }
}

impl KafkaLogs {
    fn requests(&self) -> Result<mpsc::UnboundedSender<Request>, Failure> {
        let requests = self.requests.get_or_init(|| {
            let (_context, (requests, received)) = (self.runtime.enter(), mpsc::unbounded_channel());
            self.runtime.spawn(Scanner { reader: self.reader.clone().build()?, turns: LiteMap::new() }.run(received));
            Ok(requests)
        });
        requests.clone()
    }
}

/// Waits until the transactions that are open now, below `limit`, have ended.
async fn stable_end(
    requests: Result<mpsc::UnboundedSender<Request>, Failure>,
    partition: TopicPartition,
    mut limit: Offset,
) -> Result<Offset, Failure> {
    let (began, requests) = (tokio::time::Instant::now(), requests?);
    loop {
        let (reply, answer) = oneshot::channel();
        requests.send(Request::Unstable(partition.clone(), reply)).map_err(|_| stopped())?;
        let Range { start, end } = answer.await.map_err(|_| stopped())??;
        limit = limit.min(end);
        if start >= limit {
            return Ok(limit);
        } else if began.elapsed() >= TIMEOUT {
            return Err(format!("a transaction that is still open hides {partition} from offset {start} on").into());
        }
        tokio::time::sleep(RECHECK).await;
    }
}

fn stopped() -> Failure {
    "the app's runtime has shut down".into()
}

impl Logs for KafkaLogs {
    #[cfg(feature = "admin")]
    fn describe(&self, topic: &Topic) -> Pending<Result<Option<TopicLayout>, Failure>> {
        let task = self.runtime.spawn(Arc::clone(&self.layouts).find(topic.clone()));
        Box::pin(async { task.await.unwrap_or_else(|_| Err(stopped())) })
    }

    #[cfg(not(feature = "admin"))]
    fn describe(&self, _: &Topic) -> Pending<Result<Option<TopicLayout>, Failure>> {
        Box::pin(async { Err("describing a topic needs karafka-core's feature `admin`".into()) })
    }

    fn end(&self, partition: &TopicPartition, limit: Offset) -> Pending<Result<Offset, Failure>> {
        // Dropping the set ends its task.
        let mut task = tokio::task::JoinSet::new();
        task.spawn_on(stable_end(self.requests(), partition.clone(), limit), &self.runtime);
        Box::pin(async move { task.join_next().await.and_then(Result::ok).unwrap_or_else(|| Err(stopped())) })
    }

    fn scan(&self, partition: &TopicPartition, offsets: Range<Offset>) -> Box<dyn Scan> {
        // There is room for the last messages and the end, so that a short scan never keeps the others waiting.
        let (chunks, received) = mpsc::channel(2);
        if offsets.is_empty() {
            _ = chunks.try_send(Ok(None));
        } else {
            match self.requests() {
                // If the scanner has stopped, the channel closes, which says so.
                Ok(requests) => _ = requests.send(Request::Scan(partition.clone(), (offsets, chunks))),
                Err(failure) => _ = chunks.try_send(Err(failure)),
            }
        }
        Box::new(received)
    }
}

impl Scan for mpsc::Receiver<Chunk> {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Chunk> {
        self.poll_recv(cx).map(|chunk| chunk.unwrap_or_else(|| Err(stopped())))
    }
}

struct Scanner {
    reader: Reader,
    /// Each partition's scans. The first is being read.
    turns: LiteMap<TopicPartition, VecDeque<Turn>>,
}

impl Scanner {
    async fn run(mut self, mut requests: mpsc::UnboundedReceiver<Request>) {
        loop {
            tokio::select! {
                biased;
                request = requests.recv() => match request {
                    Some(request) => self.take(request),
                    None => return,
                },
                Some(fetched) = self.reader.next() => self.deliver(fetched).await,
            }
        }
    }

    fn take(&mut self, request: Request) {
        match request {
            Request::Unstable(partition, reply) => {
                let ends = self.reader.ends(partition);
                tokio::spawn(async { reply.send(ends.await.map_err(Failure::from)) });
            }
            Request::Scan(partition, turn) => {
                let turns = self.turns.entry(partition.clone()).or_default();
                let is_next = turns.front().is_none_or(|(_, chunks)| chunks.is_closed());
                turns.push_back(turn);
                if is_next {
                    self.begin_turn(&partition);
                }
            }
        }
    }

    /// Starts the first scan that is still wanted.
    fn begin_turn(&mut self, partition: &TopicPartition) {
        self.turns.entry(partition.clone()).and_modify(|turns| turns.retain(|(_, chunks)| !chunks.is_closed()));
        match self.turns.get(partition).and_then(VecDeque::front) {
            Some((offsets, _)) => self.reader.read(partition, offsets.clone()),
            None => {
                self.turns.remove(partition);
                self.reader.stop(partition);
            }
        }
    }

    async fn deliver(&mut self, fetched: Result<Fetched, ReadError>) {
        match fetched {
            Ok(fetched) => {
                let (partition, is_last) = (fetched.partition().clone(), fetched.is_last());
                // A log that ends within the range has been truncated since its end was looked up.
                let is_short = fetched.end().is_some() && !is_last;
                let Some((_, chunks)) = self.turns.get(&partition).and_then(VecDeque::front) else { return };
                let is_dropped = chunks.send(Ok(Some(fetched.into_messages()))).await.is_err();
                if is_short {
                    self.end_turn(&partition, Err(format!("{partition} has become shorter").into())).await;
                } else if is_last || is_dropped {
                    self.end_turn(&partition, Ok(None)).await;
                }
            }
            Err(ReadError::Removed { .. }) => {}
            Err(ref error @ ReadError::Partition { ref partition, .. }) => {
                self.end_turn(partition, Err(error.clone().into())).await;
            }
            Err(error) => {
                for partition in Vec::from_iter(self.turns.keys().cloned()) {
                    self.end_turn(&partition, Err(error.clone().into())).await;
                }
            }
        }
    }

    async fn end_turn(&mut self, partition: &TopicPartition, last: Chunk) {
        if let Some((_, chunks)) = self.turns.get_mut(partition).and_then(VecDeque::pop_front) {
            _ = chunks.send(last).await;
        }
        self.begin_turn(partition);
    }
}

#[cfg(feature = "admin")]
mod layouts {
    use std::time::{Duration, Instant};

    use super::{Arc, Failure, LiteMap, Topic, TopicLayout};
    use crate::admin::{Admin, AdminError};
    use crate::kafka::oauth::TokenProvider;
    use crate::kafka::properties::Properties;

    /// Each partition of a new assignment asks about the same topic, and one answer serves them all for this long.
    const LIFETIME: Duration = Duration::from_secs(1);

    type Answer = Result<Option<TopicLayout>, Failure>;

    pub(super) struct Layouts {
        admin: Admin,
        known: tokio::sync::Mutex<LiteMap<Topic, (Instant, Answer)>>,
    }

    impl Layouts {
        pub(super) fn new(properties: &Properties, tokens: Option<TokenProvider>) -> Self {
            Self { admin: Admin::new(Admin::properties_from(properties), tokens), known: Default::default() }
        }

        pub(super) async fn find(self: Arc<Self>, topic: Topic) -> Answer {
            let mut known = self.known.lock().await;
            if let Some((_, answer)) = known.get(&topic).filter(|(at, _)| at.elapsed() < LIFETIME) {
                return answer.clone();
            }
            let answer = match tokio::try_join!(self.admin.describe_topic(&topic), self.admin.topic_configs(&topic)) {
                Ok((info, mut configs)) => {
                    let policy = configs.remove("cleanup.policy").and_then(|config| config.value);
                    Ok(Some(TopicLayout::new(info.partitions.len(), policy.unwrap_or_default())))
                }
                Err(AdminError::UnknownTopic(_)) => Ok(None),
                Err(error) => Err(error.into()),
            };
            known.insert(topic, (Instant::now(), answer.clone()));
            answer
        }
    }
}
