//! Makes doctests of the Rust snippets in the README and the manual, so that none can go stale.

#[doc = include_str!("../../README.md")]
mod readme {}

#[doc = include_str!("../../karafka-core/README.md")]
mod core_readme {}

#[doc = include_str!("../../karafka-pro/README.md")]
mod pro_readme {}

#[doc = include_str!("../../karafka-testing/README.md")]
mod testing_readme {}

#[doc = include_str!("../../docs/applications.md")]
mod applications {}

#[doc = include_str!("../../docs/architecture.md")]
mod architecture {}

#[doc = include_str!("../../docs/client.md")]
mod client {}

#[doc = include_str!("../../docs/extending.md")]
mod extending {}

#[doc = include_str!("../../docs/failures.md")]
mod failures {}

#[doc = include_str!("../../docs/filters.md")]
mod filters {}

#[doc = include_str!("../../docs/fleet.md")]
mod fleet {}

#[doc = include_str!("../../docs/formats.md")]
mod formats {}

#[doc = include_str!("../../docs/handlers.md")]
mod handlers {}

#[doc = include_str!("../../docs/lag.md")]
mod lag {}

#[doc = include_str!("../../docs/lifecycle.md")]
mod lifecycle {}

#[doc = include_str!("../../docs/offsets.md")]
mod offsets {}

#[doc = include_str!("../../docs/parallelism.md")]
mod parallelism {}

#[doc = include_str!("../../docs/piping.md")]
mod piping {}

#[doc = include_str!("../../docs/schemas.md")]
mod schemas {}

#[doc = include_str!("../../docs/settings.md")]
mod settings {}

#[doc = include_str!("../../docs/test-brokers.md")]
mod test_brokers {}

#[doc = include_str!("../../docs/testing.md")]
mod testing {}

#[doc = include_str!("../../docs/admin.md")]
mod admin {}

#[doc = include_str!("../../docs/cli.md")]
mod cli {}

#[doc = include_str!("../../docs/metrics.md")]
mod metrics {}

#[doc = include_str!("../../docs/operations.md")]
mod operations {}

#[doc = include_str!("../../docs/reading.md")]
mod reading {}

#[doc = include_str!("../../docs/replay.md")]
mod replay {}

#[doc = include_str!("../../docs/subscriptions.md")]
mod subscriptions {}

#[doc = include_str!("../../docs/tracing.md")]
mod tracing {}

#[doc = include_str!("../../docs/transactions.md")]
mod transactions {}

#[doc = include_str!("../../docs/compatibility.md")]
mod compatibility {}
#[doc = include_str!("../../docs/waiting.md")]
mod waiting {}
