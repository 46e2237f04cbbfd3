//! The librdkafka whose private layouts `bare` and `headers` rest on.

use std::sync::LazyLock;

use super::sys;

/// The major and minor version whose `rdkafka_msgset_reader.c` and `rdkafka_header.h` were read.
const CHECKED: i32 = 0x02_10;

/// By the library that is linked, which need not be the one that the bindings came with.
#[inline]
pub(super) fn is_checked() -> bool {
    // SAFETY: no preconditions.
    static IS_CHECKED: LazyLock<bool> = LazyLock::new(|| unsafe { sys::rd_kafka_version() } >> 16 == CHECKED);
    *IS_CHECKED
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_locked_librdkafka_is_the_one_that_was_checked() {
        assert!(super::is_checked(), "check `bare` and `headers` against its source, and then change CHECKED");
    }
}
