//! Makes doctests of the Rust snippets in the README and the manual, so that none can go stale.

#[doc = include_str!("../../README.md")]
mod readme {}

#[doc = include_str!("../../karafka-core/README.md")]
mod core_readme {}

#[doc = include_str!("../../karafka-pro/README.md")]
mod pro_readme {}

#[doc = include_str!("../../karafka-testing/README.md")]
mod testing_readme {}

#[doc = include_str!("../../docs/guides/applications.md")]
mod applications {}

#[doc = include_str!("../../docs/guides/clusters.md")]
mod clusters {}

#[doc = include_str!("../../docs/guides/extending.md")]
mod extending {}

#[doc = include_str!("../../docs/guides/failures.md")]
mod failures {}

#[doc = include_str!("../../docs/guides/handlers.md")]
mod handlers {}

#[doc = include_str!("../../docs/guides/offsets.md")]
mod offsets {}

#[doc = include_str!("../../docs/guides/operations.md")]
mod operations {}

#[doc = include_str!("../../docs/guides/parallelism.md")]
mod parallelism {}

#[doc = include_str!("../../docs/guides/schemas.md")]
mod schemas {}

#[doc = include_str!("../../docs/guides/testing.md")]
mod testing {}

#[doc = include_str!("../../docs/guides/transactions.md")]
mod transactions {}

#[doc = include_str!("../../docs/guides/waiting.md")]
mod waiting {}

#[doc = include_str!("../../docs/reference/cli.md")]
mod cli {}

#[doc = include_str!("../../docs/reference/http.md")]
mod http {}

#[doc = include_str!("../../docs/reference/logins.md")]
mod logins {}

#[doc = include_str!("../../docs/reference/metrics.md")]
mod metrics {}

#[doc = include_str!("../../docs/reference/settings.md")]
mod settings {}

/// `tests/upgrade` names this file as a release had it, so that the snippets of that manual run against today's crates.
#[cfg(released_manual)]
mod released {
    include!(env!("RELEASED_MANUAL"));
}
