//! The settings and combinations that `build()` refuses.

use std::time::Duration;

use karafka_core::extension::{Coordinate, Deferral, DeferredStore, StoreContext, Strategy};
use karafka_core::prelude::*;
use karafka_core::{AppBuilder, InvalidSetting, Partitioner, Topic};
use karafka_pro::prelude::*;

use crate::support::{HOUR, SECOND, TOPIC, app};

fn route() -> Route {
    Route::each(TOPIC, |_: Message, _: Context| async { Ok(()) })
}

/// Each invalid setting, as it is printed. Building connects to nothing.
fn refusals(app: AppBuilder) -> Vec<String> {
    let error = app.brokers("127.0.0.1:9092").build().err();
    error.iter().flat_map(|error| error.settings()).map(ToString::to_string).collect()
}

#[test]
fn what_cannot_work_is_refused_with_the_setting_and_the_reason() {
    let (lanes, keys) = (VirtualPartitions::by_key, ParallelKeys::by_key);
    let stored = || route().start_from(|_| async { Ok(None) });
    for (route, setting, reason) in [
        (route().virtual_partitions(lanes().max_partitions(0)), "max_partitions", "from 1 to 65535"),
        (route().virtual_partitions(lanes().max_partitions(65_536)), "max_partitions", "from 1 to 65535"),
        (route().virtual_partitions(lanes().max_ahead(0)), "max_ahead", "at least 1"),
        (route().virtual_partitions(lanes().balanced().reducer(|_, _| Ok(0))), "balanced", "a reducer"),
        (route().virtual_partitions(lanes().balanced()).manual_offsets(), "balanced", "manual offsets"),
        (route().manual_offsets().parallel_keys(keys()), "parallel_keys", "manual offsets"),
        (route().parallel_keys(keys().concurrency(0)), "concurrency", "from 1 to 65535"),
        (route().parallel_keys(keys().concurrency(65_536)), "concurrency", "from 1 to 65535"),
        (route().parallel_keys(keys().metadata_limit(32_768)), "metadata_limit", "at most 32767"),
        (stored().virtual_partitions(lanes()), "start_from", "lanes"),
        (stored().parallel_keys(keys()), "start_from", "lanes"),
        (route().virtual_partitions(lanes()).parallel_keys(keys()), "strategy", "several"),
        (route().virtual_partitions(lanes()).partitioner(|_| Partitioner::default()), "strategy", "several"),
        (route().defer(Defer::to(TOPIC)), "defer", "a topic of its own"),
        (route().defer(Defer::to("x")).dead_letter_queue(DeadLetterQueue::new("x")), "defer", "dead letter queue"),
        (route().defer(Defer::to("x")).manual_offsets(), "defer", "manual_offsets"),
        (route().defer(Defer::to("x")).transactional("shop"), "defer", "transactional"),
        (route().defer(Defer::to("x")).virtual_partitions(lanes()), "defer", "virtual partitions"),
        (stored().defer(Defer::to("x")), "defer", "start_from"),
        (route().throttle(0, SECOND), "throttle", "count must be at least 1"),
        (route().throttle(1, Duration::ZERO), "throttle", "period must be more than zero"),
        (route().throttle_route(0, SECOND), "throttle_route", "count must be at least 1"),
        (route().throttle_route(1, Duration::ZERO), "throttle_route", "period must be more than zero"),
        (route().expire_after(Duration::ZERO), "expire_after", "more than zero"),
        (route().expire_after(SECOND).delay(SECOND), "expire_after", "longer than the delay of 1s"),
        (route().delay(HOUR).delay(Duration::ZERO).expire_after(SECOND), "expire_after", "delay of 3600s"),
        (route().require_insights().kafka("statistics.interval.ms", 0), "require_insights", "needs statistics"),
        (route().transactional("shop").virtual_partitions(lanes()), "transactional", "lanes"),
        (route().parallel_keys(keys()).transactional("shop"), "transactional", "lanes"),
        (route().transactional("shop").manual_offsets(), "transactional", "manual_offsets"),
        (stored().transactional("shop"), "transactional", "start_from"),
        (route().transactional("shop").kafka("isolation.level", "read_uncommitted"), "transactional", "read_committed"),
        (route().matching("events("), "matching", "unclosed group"),
        (route().matching("a)|(b"), "matching", "unopened group"),
        (route().matching(TopicPattern::new(".+").except("*")), "matching", "\"*\" is not a regular expression"),
        (route().matching(""), "matching", "empty"),
        (route().matching(".+").discovery_interval(Duration::ZERO), "discovery_interval", "more than zero"),
        (route().assign([0; 0]), "assign", "no partition"),
        (route().assign([0, -1]), "assign", "no partition -1"),
        (route().assign([0]).matching(".+"), "assign", "pattern"),
        (route().matching(".+").assign_all(), "assign", "pattern"),
        (route().assign_all().transactional("shop"), "transactional", "fence"),
        (route().transactional(" "), "transactional", "empty"),
        (route().transactional("a\0"), "transactional", "control"),
        (route().transactional(Transactions::new("shop").producers(0)), "transactional", "from 1 to 1024"),
        (route().transactional(Transactions::new("shop").timeout(Duration::ZERO)), "transactional", "a second"),
    ] {
        let refusals = refusals(app(route));
        let says_all = |text: &str| [TOPIC, setting, reason].iter().all(|part| text.contains(part));
        assert!(matches!(&refusals[..], [only] if says_all(only)), "{setting}, {reason}: {refusals:?}");
    }
}

#[test]
fn insights_cannot_be_required_of_statistics_that_are_off_or_too_rare() {
    for (interval, refused) in [(Duration::ZERO, 1), (300 * SECOND, 1), (299 * SECOND, 0)] {
        let refusals = refusals(app(route().require_insights()).statistics_interval(interval));
        assert_eq!(refusals.iter().filter(|text| text.contains("statistics_interval()")).count(), refused);
        assert_eq!(refusals.len(), refused);
    }
}

#[test]
fn routes_that_cannot_share_a_consumer_group_are_refused_and_accepted_apart() {
    let other = || Route::each("refunds", |_: Message, _: Context| async { Ok(()) });
    for (first, second, reason) in [
        (route().assign([0]), other(), "while the group has members"),
        (other().matching(".+"), route().assign_all(), "while the group has members"),
        (route().assign([0]), route().assign([1]), "has two routes"),
        (route(), route().matching(".+"), "another name"),
    ] {
        let together = refusals(app(first.clone()).route(second.clone()));
        assert!(matches!(&together[..], [only] if only.contains(reason)), "{reason}: {together:?}");
        assert_eq!(refusals(app(first).route(second.consumer_group("apart"))), [""; 0]);
    }
}

#[test]
fn pros_refusals_come_together_with_cores() {
    let route = route().max_messages(0).virtual_partitions(VirtualPartitions::by_key().max_ahead(0));
    let refusals = refusals(app(route).lag_compensation(LagCompensation::every(Duration::ZERO)));
    let named = ["lag_compensation", "max_ahead", "max_messages"];
    assert_eq!(named.map(|name| refusals.iter().filter(|text| text.contains(name)).count()), [1; 3], "{refusals:?}");
}

#[test]
fn the_largest_settings_and_fixed_lanes_with_manual_offsets_are_accepted() {
    for route in [
        route().manual_offsets().virtual_partitions(VirtualPartitions::by_key().max_partitions(65_535)),
        route().parallel_keys(ParallelKeys::by_key().concurrency(65_535).metadata_limit(32_767)),
    ] {
        assert_eq!(refusals(app(route)), [""; 0]);
    }
}

#[test]
fn a_strategy_that_would_start_no_job_is_refused() {
    struct Idle;

    impl Strategy for Idle {
        fn coordinate(&self, partition: &TopicPartition) -> Box<dyn Coordinate> {
            ParallelKeys::by_key().coordinate(partition)
        }

        fn concurrency(&self) -> Option<usize> {
            Some(0)
        }
    }

    let refusals = refusals(app(route().strategy(Idle)));
    assert!(matches!(&refusals[..], [only] if only.contains("concurrency must be at least 1")), "{refusals:?}");
}

#[test]
fn deferral_needs_an_idempotent_producer() {
    let refused = refusals(app(route().defer(Defer::to("x"))).producer_kafka("enable.idempotence", false));
    assert!(
        matches!(&refused[..], [only] if only.contains("defer: needs an idempotent producer, so leave the property enable.idempotence out")),
        "{refused:?}"
    );
}

#[test]
fn a_deferral_of_ones_own_can_refuse_its_settings() {
    struct Nowhere;

    impl Deferral for Nowhere {
        fn topic(&self) -> Option<&Topic> {
            None
        }

        fn longest_in_memory(&self) -> Duration {
            SECOND
        }

        fn check(&self) -> Vec<InvalidSetting> {
            vec![InvalidSetting::new("table", "must be named")]
        }

        fn open(&self, _: StoreContext) -> Box<dyn DeferredStore> {
            unreachable!("the app is not built")
        }
    }

    let found = refusals(app(route().deferral(Nowhere)));
    assert!(matches!(&found[..], [only] if only.contains("table") && only.contains("must be named")), "{found:?}");
}
