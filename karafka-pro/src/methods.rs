//! The methods that this crate adds to core's types.

use karafka_core::{AppBuilder, Context, Offset, Route};

use crate::{Collapse, LagCompensation, ParallelKeys, Refresher, Transactions, VirtualPartitions};

/// Pro's settings on a [`Route`].
pub trait RouteExt: sealed::Sealed {
    /// Spreads each partition over lanes.
    fn virtual_partitions(self, settings: VirtualPartitions) -> Route;

    /// Handles many keys of each partition at once.
    fn parallel_keys(self, settings: ParallelKeys) -> Route;

    /// Commits each job's records and offsets in one transaction. It takes the prefix of the
    /// transactional ids, or [`Transactions`].
    fn transactional(self, settings: impl Into<Transactions>) -> Route;
}

impl RouteExt for Route {
    fn virtual_partitions(self, settings: VirtualPartitions) -> Route {
        self.strategy(settings)
    }

    fn parallel_keys(self, settings: ParallelKeys) -> Route {
        self.strategy(settings)
    }

    fn transactional(self, settings: impl Into<Transactions>) -> Route {
        settings.into().install(self)
    }
}

/// Pro's settings on an [`AppBuilder`].
pub trait AppBuilderExt: sealed::Sealed {
    /// Keeps lag true while partitions aren't being fetched.
    fn lag_compensation(self, settings: LagCompensation) -> AppBuilder;
}

impl AppBuilderExt for AppBuilder {
    fn lag_compensation(self, settings: LagCompensation) -> AppBuilder {
        let refresher = Refresher::new(settings);
        settings
            .check()
            .into_iter()
            .fold(self, Self::refuse)
            .observer(refresher.clone())
            .statistics_decorator(refresher)
    }
}

/// What pro adds to a handler's [`Context`].
pub trait ContextExt: sealed::Sealed {
    /// Whether the partition's virtual partitions are collapsed, so that this job has messages of
    /// all its lanes. It doesn't change while a job has messages, unless the partition is moved.
    fn is_collapsed(&self) -> bool;

    /// Asks for the partition's unfinished messages, up to and including `offset`, to run on one
    /// lane in offset order. Jobs that are running end first. The highest request wins. It does
    /// nothing on a route without virtual partitions.
    fn collapse_until(&self, offset: impl Into<Offset>);
}

impl ContextExt for Context {
    fn is_collapsed(&self) -> bool {
        self.extension().is_some_and(Collapse::is_collapsed)
    }

    fn collapse_until(&self, offset: impl Into<Offset>) {
        if let Some(collapse) = self.extension::<Collapse>() {
            collapse.request(offset.into());
        }
    }
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for karafka_core::Route {}
    impl Sealed for karafka_core::AppBuilder {}
    impl Sealed for karafka_core::Context {}
}
