//! Applies [`Settings`](crate::settings::Settings) over what an app's code has set.

mod apply;
#[cfg(feature = "cli")]
mod describe;
mod extensions;
mod keys;
mod resolve;
#[cfg(all(test, feature = "cli"))]
mod tests;

pub(crate) use apply::Applied;
