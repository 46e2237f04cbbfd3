//! What is measured, and who takes part.

use crate::data::{Data, Keys, Values};
use crate::trial::Contender::{self, Bare, Batches, Each, Ideal, Lanes};
use crate::trial::{Handler, Setup, Trouble};

const BARE: &str = "bare loop";
const CONVERTER: &str = "bare loop, schema_registry_converter";
const BATCH: &str = "batch handler";
const EACH: &str = "per-message handler";
const KEYS: &str = "parallel keys";
const IDEAL: &str = "ideal, without Kafka";
/// The peers that handle messages in a plain loop.
const LOOPS: [&str; 4] = ["ruststream", "krafka", "java", "franz-go"];

pub(crate) struct Workload {
    pub(crate) name: &'static str,
    /// Each with its name. The others are compared with the first.
    pub(crate) entrants: Vec<(&'static str, Setup)>,
}

impl Workload {
    fn new(
        name: &'static str,
        handler: Handler,
        data: Data,
        contenders: impl IntoIterator<Item = (&'static str, Contender)>,
    ) -> Self {
        let setup = |contender| Setup {
            contender,
            handler,
            data,
            trouble: Trouble::None,
            budget: None,
            watches_memory: false,
            watches_start: false,
            records_metrics: false,
            deferred: None,
            reports: false,
        };
        Self { name, entrants: contenders.into_iter().map(|(name, contender)| (name, setup(contender))).collect() }
    }

    /// Adds a copy of the last entrant, changed.
    fn and(mut self, name: &'static str, change: impl FnOnce(&mut Setup)) -> Self {
        let mut setup = self.entrants[self.entrants.len() - 1].1.clone();
        change(&mut setup);
        self.entrants.push((name, setup));
        self
    }

    fn with_peers(self, names: &[&'static str], concurrency: usize) -> Self {
        let peer = |name: &str| Contender::Peer(name.into(), concurrency);
        names.iter().fold(self, |workload, name| workload.and(name, |setup| setup.contender = peer(name)))
    }

    fn watching_start(mut self) -> Self {
        self.entrants.iter_mut().for_each(|(_, setup)| setup.watches_start = true);
        self
    }

    fn watching_memory(mut self, budget: Option<usize>) -> Self {
        self.entrants.iter_mut().for_each(|(_, setup)| (setup.budget, setup.watches_memory) = (budget, true));
        self
    }
}

fn data(partitions: i32, messages: u64, values: Values) -> Data {
    Data { partitions, empty: 0, messages, values, keys: Keys::None }
}

fn keyed(messages: u64, keys: Keys) -> Data {
    Data { keys, ..data(1, messages, Values::Noise(100)) }
}

pub(crate) fn all() -> Vec<Workload> {
    let (firehose, even) = (|partitions| data(partitions, 6_400_000, Values::Noise(100)), Keys::Even(10_000));
    let no_op = |name, partitions| {
        Workload::new(name, Handler::Nothing, firehose(partitions), [(BARE, Bare), (BATCH, Batches), (EACH, Each)])
    };
    let json =
        |name, values| Workload::new(name, Handler::Json, data(8, 800_000, values), [(BARE, Bare), (EACH, Each)]);
    let slow = |name, millis, data, concurrency| {
        Workload::new(
            name,
            Handler::Wait(millis),
            data,
            [(IDEAL, Ideal(concurrency)), (KEYS, Contender::Keys(concurrency))],
        )
    };
    // Each lane gets about as many messages as the single one does, so all run for about as long.
    let lanes = |setup: &mut Setup, lanes: u16| {
        (setup.contender, setup.data) = (Lanes(lanes.into()), keyed(600 * u64::from(lanes), Keys::Even(1 << 20)));
    };
    let transactions = |name, partitions, messages| {
        let contenders = [("at least once", Batches), ("transactional", Contender::Transactions)];
        Workload::new(name, Handler::Forward, data(partitions, messages, Values::Noise(100)), contenders)
    };
    let backlog = |partitions| data(partitions, 1_000_000, Values::Noise(1000));
    let one_each = |partitions: u16| data(partitions.into(), partitions.into(), Values::Noise(100));
    vec![
        no_op("firehose-1", 1),
        no_op("firehose-32", 32).with_peers(&LOOPS, 1),
        Workload::new("metrics", Handler::Nothing, firehose(32), [("no recorder", Batches)])
            .and("Prometheus recorder", |setup| setup.records_metrics = true),
        Workload::new("fleet", Handler::Nothing, firehose(32), [("alone", Batches)])
            .and("in a fleet", |setup| setup.reports = true),
        json("json-lz4", Values::JsonLz4).with_peers(&LOOPS, 1),
        json("json-zstd", Values::JsonZstd).with_peers(&LOOPS, 1),
        Workload::new(
            "hot-partition",
            Handler::Json,
            Data { empty: 7, ..data(8, 300_000, Values::JsonLz4) },
            [(BARE, Bare), (EACH, Each)],
        ),
        Workload::new("avro", Handler::Avro(false), data(8, 800_000, Values::Avro), [(CONVERTER, Bare), (EACH, Each)])
            .with_peers(&["java", "franz-go"], 1)
            .and("with a newer reader's schema", |setup| {
                (setup.contender, setup.handler) = (Each, Handler::Avro(true))
            }),
        Workload::new(
            "burn-50us",
            Handler::Burn(50),
            data(8, 80_000, Values::Noise(100)),
            [(BARE, Bare), (EACH, Each)],
        ),
        Workload::new(
            "layers",
            Handler::Nothing,
            firehose(32),
            [("no layer", Each), ("one layer", Contender::Layered)],
        ),
        Workload::new("lanes", Handler::Wait(10), keyed(600, Keys::Even(1 << 20)), [("1 lane", Lanes(1))])
            .and("8 lanes", |setup| lanes(setup, 8))
            .and("64 lanes", |setup| lanes(setup, 64)),
        slow("keys-10ms", 10, keyed(300_000, even), 1000).with_peers(&["ruststream", "parallel-consumer"], 1000),
        slow("keys-100ms", 100, keyed(500_000, even), 10_000),
        slow("keys-zipf-1", 10, keyed(5000, Keys::Zipf(1.0)), 1000),
        slow("keys-zipf-0.5", 10, keyed(100_000, Keys::Zipf(0.5)), 1000),
        Workload::new(
            "keys-failing",
            Handler::Wait(10),
            keyed(300_000, even),
            [("none failing", Contender::Keys(1000))],
        )
        .and("1% failing for a minute", |setup| {
            (setup.trouble, setup.data) = (Trouble::FailingKeys, keyed(5_400_000, even))
        }),
        Workload::new("waiting", Handler::Wait(10), keyed(300_000, even), [("no deferral", Contender::Keys(1000))])
            .and("500,000 deferred", |setup| setup.deferred = Some(500_000))
            .and("1,000,000 deferred", |setup| setup.deferred = Some(1_000_000)),
        Workload::new(
            "keys-no-op",
            Handler::Nothing,
            keyed(5_400_000, even),
            [(BARE, Bare), (KEYS, Contender::Keys(1000))],
        ),
        Workload::new("latency", Handler::Latency, data(4, 60_000, Values::Noise(100)), [(BARE, Bare), (EACH, Each)]),
        Workload::new("stuck", Handler::Nothing, firehose(32), [("32 running", Batches)])
            .and("1 stuck, 31 running", |setup| setup.trouble = Trouble::StuckPartition),
        Workload::new(
            "forward",
            Handler::Forward,
            data(32, 2_400_000, Values::Noise(100)),
            [(BARE, Bare), (BATCH, Batches)],
        ),
        Workload::new(
            "producer",
            Handler::Produce,
            data(32, 2_400_000, Values::Noise(100)),
            [(BARE, Bare), ("send", Each), ("send_all", Batches)],
        ),
        transactions("transactions-32", 32, 2_400_000).with_peers(&["kafka-streams"], 2),
        transactions("transactions-4", 4, 800_000),
        Workload::new("backlog", Handler::Wait(100), backlog(32), [("32 partitions", Batches)]).watching_memory(None),
        Workload::new("memory", Handler::Wait(50), backlog(100), [("100 partitions", Batches)])
            .and("1,000 partitions", |setup| setup.data = backlog(1000))
            .watching_memory(Some(64 << 20)),
        Workload::new("memory-minute", Handler::Wait(500), backlog(1000), [("1,000 partitions", Batches)])
            .watching_memory(Some(64 << 20)),
        Workload::new("start", Handler::Nothing, one_each(300), [("300 partitions", Batches)])
            .and("1,000 partitions", |setup| setup.data = one_each(1000))
            .and("3,000 partitions", |setup| setup.data = one_each(3000))
            .watching_start(),
        Workload::new(
            "memory-large",
            Handler::Wait(5),
            data(100, 2000, Values::Blank(1_000_000)),
            [("100 partitions", Batches)],
        )
        .watching_memory(Some(64 << 20)),
        Workload::new("idle", Handler::Idle, data(100, 0, Values::Noise(0)), [(BARE, Bare), (EACH, Each)])
            .and("in a fleet", |setup| setup.reports = true),
    ]
}
