//! The values of an extension that an operator may change without a release.

use std::sync::Arc;
use std::time::Duration;

/// One value of a [`Strategy`](super::Strategy), a [`FilterPolicy`](super::FilterPolicy) or a
/// [`Deferral`](super::Deferral), which `T` names. Its key is `routes.TOPIC.KEY` in every source of settings, and `info`
/// shows it, so it must be no secret. `build()` checks a changed extension like any other.
///
/// Each constructor takes the key, the present value, and a function that makes a copy of the extension with another.
///
/// ```
/// use std::sync::Arc;
///
/// use karafka_core::extension::{FilterPolicy, MakeFilter, Setting};
///
/// struct Sample { one_in: usize }
///
/// impl FilterPolicy for Sample {
///     fn settings(&self) -> Vec<Setting<'_, dyn FilterPolicy>> {
///         vec![Setting::count("sample.one_in", self.one_in, |one_in| Arc::new(Sample { one_in }) as _)]
///     }
/// #   fn start(&self) -> MakeFilter { unreachable!() }
/// }
/// ```
#[derive(derive_more::Debug)]
#[debug("Setting({key:?})")]
#[cfg_attr(not(feature = "cli"), allow(dead_code))]
pub struct Setting<'a, T: ?Sized> {
    pub(crate) key: &'static str,
    pub(crate) value: SettingValue<'a, T>,
}

type Change<'a, V, T> = Box<dyn Fn(V) -> Arc<T> + 'a>;

#[cfg_attr(not(feature = "cli"), allow(dead_code))]
pub(crate) enum SettingValue<'a, T: ?Sized> {
    Count(usize, Change<'a, usize, T>),
    Size(usize, Change<'a, usize, T>),
    Duration(Duration, Change<'a, Duration, T>),
    Flag(bool, Change<'a, bool, T>),
}

impl<'a, T: ?Sized> Setting<'a, T> {
    /// A whole number.
    pub fn count(key: &'static str, value: usize, change: impl Fn(usize) -> Arc<T> + 'a) -> Self {
        Self { key, value: SettingValue::Count(value, Box::new(change)) }
    }

    /// A number of bytes, which may be written as `4 KiB`.
    pub fn size(key: &'static str, value: usize, change: impl Fn(usize) -> Arc<T> + 'a) -> Self {
        Self { key, value: SettingValue::Size(value, Box::new(change)) }
    }

    /// A length of time, which is written as `2m 30s`.
    pub fn duration(key: &'static str, value: Duration, change: impl Fn(Duration) -> Arc<T> + 'a) -> Self {
        Self { key, value: SettingValue::Duration(value, Box::new(change)) }
    }

    /// True or false.
    pub fn flag(key: &'static str, value: bool, change: impl Fn(bool) -> Arc<T> + 'a) -> Self {
        Self { key, value: SettingValue::Flag(value, Box::new(change)) }
    }
}
