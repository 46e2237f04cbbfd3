//! Copies a fetched message's headers. This is the only code that relies on librdkafka's private layouts:
//!
//! - A value points into its fetched record (`rdkafka_msgset_reader.c`). Skipping `rd_kafka_message_headers`,
//!   which allocates even if there are none, saves a third of the CPU when the handler does nothing.
//! - A header's name follows its length (`rdkafka_header.h`). The API gives only a C string, and Kafka allows
//!   a NUL in a name.
//!
//! So `rdkafka-sys` is pinned. Before raising the pin and [`LIBRDKAFKA`], check both files again, and what
//! `fetch_waits.rs` relies on.

use std::ffi::{c_char, c_void};
use std::mem::offset_of;
use std::ptr;

use super::{bytes, sys, text};
use crate::model::error::{ErrorCode, KafkaError};
use crate::model::message::ChunkBuilder;

/// The major and minor version whose layouts were checked.
const LIBRDKAFKA: i32 = 0x02_10;
const NO_HEADERS: i32 = -156;

/// librdkafka's `rd_kafka_header_t`.
#[repr(C)]
struct RawHeader {
    serialised_size: usize,
    value_size: usize,
    name_size: usize,
    value: *const c_void,
    name: [c_char; 0],
}

/// Every consumer must pass this, because rdkafka's `dynamic-linking` feature gets around the pin.
pub(super) fn check_version() -> Result<(), KafkaError> {
    // SAFETY: no preconditions.
    if unsafe { sys::rd_kafka_version() } >> 16 == LIBRDKAFKA {
        return Ok(());
    }
    // SAFETY: the string is static or thread-local.
    let linked = unsafe { text(sys::rd_kafka_version_str()) };
    let why = format!("librdkafka {linked} is linked, and only 2.16 is supported; use the one that rdkafka-sys builds");
    Err(KafkaError::new(ErrorCode::INVALID_ARGUMENT, why).into_fatal())
}

/// Adds the headers to the chunk's last message. Returns false if librdkafka can't parse them.
///
/// # Safety
/// `message` must be live, fetched, not an error, and used by no other thread. [`check_version`] must have passed.
#[inline]
pub(super) unsafe fn copy(message: *const sys::rd_kafka_message_t, chunk: &mut ChunkBuilder) -> bool {
    // SAFETY: the caller's promise. The detached headers are ours. Each name is the last field of a
    // `RawHeader`, whose allocation holds all `name_size` bytes of it.
    unsafe {
        if has_none((*message).payload.cast(), (*message).len) {
            return true;
        }
        let mut headers = ptr::null_mut();
        // They are allocated here, so they are freed here, though the message may be freed on another thread.
        let code = sys::rd_kafka_message_detach_headers(message.cast_mut(), &raw mut headers) as i32;
        if code != 0 {
            return code == NO_HEADERS;
        }
        let (mut name, mut value, mut length, mut index) = (ptr::null(), ptr::null(), 0, 0);
        while sys::rd_kafka_header_get_all(headers, index, &raw mut name, &raw mut value, &raw mut length) as i32 == 0 {
            let name_size = (*name.byte_sub(offset_of!(RawHeader, name)).cast::<RawHeader>()).name_size;
            chunk.push_header(std::slice::from_raw_parts(name.cast(), name_size), bytes(value.cast(), length));
            index += 1;
        }
        sys::rd_kafka_headers_destroy(headers);
        true
    }
}

/// Whether the header count that follows a value in its record is zero. False if that can't be told.
///
/// # Safety
/// `value` and `length` must be those of a message that is fit for [`copy`].
#[inline]
unsafe fn has_none(value: *const u8, length: usize) -> bool {
    // The width of the value's length as a zigzag varint. A null or empty value doesn't point into the record.
    let width = match length {
        1..0x40 => 1,
        0x40..0x2000 => 2,
        0x2000..0x10_0000 => 3,
        0x10_0000..0x800_0000 => 4,
        _ => return false,
    };
    // SAFETY: every record format has at least four bytes before the value, in the same buffer.
    let first = unsafe { value.sub(width).read() };
    // One fetch can mix message formats. In v0 and v1 the value may end the buffer, and its length is a big-endian
    // i32, which never passes this test.
    let is_v2 = if width == 1 { usize::from(first) == length * 2 } else { first >= 0x80 };
    // SAFETY: in format v2 the header count follows the value, which brokers validate on produce.
    is_v2 && unsafe { value.add(length).read() } == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    const LENGTHS: [usize; 10] = [1, 2, 0x3f, 0x40, 0x80, 0x1fff, 0x2000, 0x8080, 0xf_ffff, 0x10_0000];

    fn check(before: &[u8], length: usize, after: &[u8]) -> bool {
        let record = [&[0; 4], before, &vec![0xff; length], after].concat().into_boxed_slice();
        // SAFETY: the buffer is laid out as a fetched record is.
        unsafe { has_none(record.as_ptr().add(4 + before.len()), length) }
    }

    fn varint(length: usize) -> Vec<u8> {
        let groups = std::iter::successors(Some(length * 2), |rest| Some(rest >> 7).filter(|rest| *rest > 0));
        groups.map(|rest| (rest & 0x7f) as u8 | if rest > 0x7f { 0x80 } else { 0 }).collect()
    }

    #[test]
    fn a_record_has_none_if_it_counts_no_headers() {
        for length in LENGTHS {
            assert!(check(&varint(length), length, &[0]), "{length}");
            assert!(!check(&varint(length), length, &[2, 2, b'h', 1]), "{length}");
        }
    }

    #[test]
    fn nothing_is_read_after_a_value_in_the_old_format() {
        for length in LENGTHS {
            assert!(!check(&u32::try_from(length).unwrap().to_be_bytes(), length, &[0]), "{length}");
        }
    }
}
