//! A route's settings, and the checks on them.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{Backoff, FloodGuard, GiveUp, OutOfRange};
use crate::kafka::properties::Properties;
use crate::model::error::InvalidSetting;
use crate::model::failure::Failure;
use crate::model::message::{Message, SeekTarget, Topic, TopicPartition};
use crate::model::subscription::{InitialOffset, RouteSubscription, SubscriptionKind, check_group_name};
use crate::producer::Pending;
use crate::producer::{Producer, Transact};
use crate::routing::extension::{Deferral, FilterOutline, FilterPolicy, RouteOutline, Strategy};
use crate::routing::handler::{Handler, Layered, Wrap};

pub(crate) type StartFrom = Arc<dyn Fn(TopicPartition) -> Pending<Result<Option<SeekTarget>, Failure>> + Send + Sync>;
pub(crate) type MakeTransact = Arc<dyn Fn(&Producer) -> Arc<dyn Transact> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct RouteSpec {
    /// The topic or, for a route with a pattern, the route's name.
    pub(crate) topic: Topic,
    pub(crate) kind: SubscriptionKind,
    pub(crate) discovery_interval: Duration,
    pub(crate) handler: Arc<dyn Handler>,
    /// The outermost comes first.
    pub(crate) layers: Vec<Wrap>,
    pub(crate) takes_app_layers: bool,
    pub(crate) consumer_group: Option<String>,
    pub(crate) subscription_group: Option<String>,
    pub(crate) properties: Properties,
    pub(crate) max_messages: usize,
    pub(crate) max_bytes: usize,
    pub(crate) min_messages: usize,
    pub(crate) max_wait_time: Duration,
    pub(crate) backoff: Backoff,
    pub(crate) timeout: Option<Duration>,
    /// More than one, here or in `strategies`, is refused.
    pub(crate) give_up: Vec<GiveUp>,
    pub(crate) strategies: Vec<Arc<dyn Strategy>>,
    pub(crate) filters: Vec<Arc<dyn FilterPolicy>>,
    pub(crate) flood_guard: FloodGuard,
    pub(crate) deferral: Option<Arc<dyn Deferral>>,
    pub(crate) manual_offsets: bool,
    pub(crate) offset_metadata_limit: usize,
    pub(crate) transactions: Option<MakeTransact>,
    pub(crate) tick_interval: Duration,
    pub(crate) initial_offset: InitialOffset,
    pub(crate) out_of_range: OutOfRange,
    pub(crate) start_from: Option<StartFrom>,
    /// What extensions found wrong while they were being added.
    pub(crate) refused: Vec<InvalidSetting>,
}

impl RouteSpec {
    pub(super) fn new(topic: Topic, handler: Arc<dyn Handler>) -> Self {
        Self {
            topic,
            kind: SubscriptionKind::Named,
            discovery_interval: Duration::from_secs(10),
            handler,
            layers: Vec::new(),
            takes_app_layers: true,
            consumer_group: None,
            subscription_group: None,
            properties: Properties::default(),
            max_messages: 500,
            max_bytes: 2 << 20,
            min_messages: 1,
            max_wait_time: Duration::from_secs(1),
            backoff: Backoff::default(),
            timeout: None,
            give_up: Vec::new(),
            strategies: Vec::new(),
            filters: Vec::new(),
            flood_guard: FloodGuard::new(),
            deferral: None,
            manual_offsets: false,
            offset_metadata_limit: 4096,
            transactions: None,
            tick_interval: Duration::from_secs(5),
            initial_offset: InitialOffset::default(),
            out_of_range: OutOfRange::default(),
            start_from: None,
            refused: Vec::new(),
        }
    }

    /// The route as it runs, with its handler inside the app's layers and its own.
    pub(crate) fn within(&self, app_layers: &[Wrap]) -> Self {
        let layers = [if self.takes_app_layers { app_layers } else { &[] }, &self.layers].concat();
        Self { handler: Layered::around(Arc::clone(&self.handler), &layers), layers: Vec::new(), ..self.clone() }
    }

    pub(super) fn set_kind(&mut self, kind: SubscriptionKind) {
        if self.kind.needs_discovery() && self.kind.fixed().is_some() != kind.fixed().is_some() {
            let reason = "cannot be used with a pattern: partitions are assigned from the one topic that a route names";
            self.refused.push(InvalidSetting::new("assign", reason));
        }
        self.kind = kind;
    }

    pub(crate) fn takes_topic(&self, topic: &Topic) -> bool {
        self.kind.takes_topic(&self.topic, topic)
    }

    pub(crate) fn give_up(&self) -> Option<&GiveUp> {
        self.give_up.first()
    }

    pub(crate) fn subscription(&self) -> RouteSubscription<'_> {
        RouteSubscription { topic: &self.topic, kind: &self.kind, discovery_interval: self.discovery_interval }
    }

    pub(crate) fn strategy(&self) -> Option<&dyn Strategy> {
        self.strategies.first().map(|strategy| &**strategy)
    }

    /// The topics that the route itself writes to.
    pub(crate) fn side_topics(&self) -> impl Iterator<Item = &Topic> {
        self.give_up()
            .and_then(|rule| rule.topic.as_ref())
            .into_iter()
            .chain(self.deferral.as_ref().and_then(|it| it.topic()))
    }

    #[inline]
    pub(crate) fn ordering_key<'a>(&self, message: &'a Message) -> Option<Cow<'a, [u8]>> {
        self.strategy().map_or_else(|| message.key().map(Cow::Borrowed), |strategy| strategy.ordering_key(message))
    }

    /// The age up to which its filters hold every message on purpose.
    pub(crate) fn delay(&self) -> Duration {
        self.filters.iter().map(|policy| policy.delay()).max().unwrap_or_default()
    }

    fn check_deferral(&self) -> Vec<String> {
        let Some(topic) = self.deferral.as_ref().map(|deferral| deferral.topic()) else { return Vec::new() };
        let reasons = [
            (topic == Some(&self.topic), "needs a topic of its own, and this is the route's"),
            (
                self.side_topics().filter(|other| Some(*other) == topic).count() > 1,
                "needs a topic of its own, and this is the dead letter queue",
            ),
            (
                self.manual_offsets,
                "cannot be used with manual_offsets(): a buffered message can't be told from one that is done",
            ),
            (
                self.transactions.is_some(),
                "cannot be used with transactional(): a deferred message has no offset to commit with its records",
            ),
            (
                self.start_from.is_some(),
                "cannot be used with start_from(): messages finish out of order, so no single stored offset says what is done",
            ),
            (
                self.strategy().is_some_and(|strategy| !strategy.orders_by_key()),
                "works on one lane and with parallel_keys(), and not with virtual partitions or a partitioner",
            ),
        ];
        topic
            .and_then(Topic::flaw)
            .into_iter()
            .chain(reasons.into_iter().filter(|it| it.0).map(|it| it.1.to_owned()))
            .collect()
    }

    pub(crate) fn check(&self) -> Vec<InvalidSetting> {
        let mut invalid = self.refused.clone();
        invalid.extend(self.topic.flaw().map(|flaw| InvalidSetting::new("topic", flaw)));
        invalid.extend(self.consumer_group.iter().filter_map(|name| check_group_name("consumer_group", name)));
        invalid.extend(self.subscription_group.iter().filter_map(|name| check_group_name("subscription_group", name)));
        invalid.extend(self.kind.check());
        invalid.extend(self.properties.check());
        invalid.extend(self.backoff.check());
        invalid.extend(self.give_up.iter().filter_map(|rule| rule.check(&self.topic)));
        invalid.extend(self.flood_guard.check());
        invalid.extend(self.check_deferral().into_iter().map(|reason| InvalidSetting::new("defer", reason)));
        invalid.extend(self.deferral.iter().flat_map(|deferral| deferral.check()));
        let outline = RouteOutline { manual_offsets: self.manual_offsets, per_message: self.handler.is_per_message() };
        let checked: Vec<_> = self.strategies.iter().map(|strategy| strategy.check(&outline)).collect();
        let valid_strategy = self.strategy().filter(|_| checked[0].is_empty());
        invalid.extend(checked.concat());
        let zero_concurrency = valid_strategy.is_some_and(|strategy| strategy.concurrency() == Some(0));
        for (wrong, setting, reason) in [
            (self.max_messages == 0, "max_messages", "must be at least 1"),
            (self.max_bytes == 0, "max_bytes", "must be at least 1"),
            (
                self.min_messages > self.max_messages.max(1),
                "min_messages",
                "is more than max_messages, so no batch could reach it",
            ),
            (self.timeout == Some(Duration::ZERO), "timeout", "must be more than zero"),
            (self.tick_interval.is_zero(), "tick_interval", "must be more than zero"),
            (self.discovery_interval.is_zero(), "discovery_interval", "must be more than zero"),
            (
                self.transactions.is_some() && self.kind.fixed().is_some(),
                "transactional",
                "cannot be used with assigned partitions: only a group can fence a process that has been replaced",
            ),
            (
                self.give_up.len() > 1,
                "dead_letter_queue",
                "a route has one dead letter queue or one skip rule, not several",
            ),
            (zero_concurrency, "strategy", "its concurrency must be at least 1"),
            (
                self.strategies.len() > 1,
                "strategy",
                "a route splits its partitions in one way, and this one is given several",
            ),
            (
                self.start_from.is_some() && !self.strategies.is_empty(),
                "start_from",
                "cannot be used with lanes: they finish out of order, so no single stored offset says what is done",
            ),
            (
                self.transactions.is_some() && !self.strategies.is_empty(),
                "transactional",
                "cannot be used with lanes: they finish out of order, so a job's commit would pass other lanes' work",
            ),
            (
                self.transactions.is_some() && self.manual_offsets,
                "transactional",
                "cannot be used with manual_offsets(): a transaction ends with its job, and a buffer outlasts that",
            ),
            (
                self.transactions.is_some() && self.start_from.is_some(),
                "transactional",
                "cannot be used with start_from(): only the group's commit says which records were written",
            ),
        ] {
            invalid.extend(wrong.then(|| InvalidSetting::new(setting, reason)));
        }
        self.named(invalid)
    }

    /// `insights` says whether the route's client reports statistics often enough to keep insights alive.
    pub(crate) fn check_filters(&self, insights: bool) -> Vec<InvalidSetting> {
        let outline = FilterOutline { policies: &self.filters, insights };
        self.named(self.filters.iter().flat_map(|policy| policy.check(&outline)).collect())
    }

    fn named(&self, invalid: Vec<InvalidSetting>) -> Vec<InvalidSetting> {
        let route = format!("route {:.80}", self.topic.escape_debug().to_string());
        invalid.into_iter().map(|setting| setting.within(&route)).collect()
    }
}

impl fmt::Debug for RouteSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Route")
            .field("topic", &self.topic)
            .field("consumer_group", &self.consumer_group)
            .finish_non_exhaustive()
    }
}
