//! Tells that a message has no headers, without asking librdkafka, which allocates even then.
//!
//! It reads the fetched record around the value, and so rests on the value's pointing into that
//! record. librdkafka doesn't promise it, so any version but the one that was read is asked instead.

use super::version::is_checked;

/// Whether a message is known to have no headers.
///
/// # Safety
/// `value` and `length` must be those of a live message that was fetched, and is not an error.
#[inline]
pub(super) unsafe fn is_bare(value: *const u8, length: usize) -> bool {
    // The bytes that the length takes as a zigzag varint. A null or empty value points at no record.
    let width = match length {
        1..0x40 => 1,
        0x40..0x2000 => 2,
        0x2000..0x10_0000 => 3,
        0x10_0000..0x800_0000 => 4,
        _ => return false,
    };
    if !is_checked() {
        return false;
    }
    // SAFETY: every record format has at least four bytes before the value, in the same buffer.
    let first = unsafe { value.sub(width).read() };
    // Before Kafka 0.11 the length is four bytes in big-endian order, which never pass this, and the
    // value may end the buffer. One fetch can hold both formats.
    let is_varint = if width == 1 { usize::from(first) == length * 2 } else { first >= 0x80 };
    // SAFETY: in the later format the count of headers follows the value, as brokers check on arrival.
    is_varint && unsafe { value.add(length).read() } == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    const LENGTHS: [usize; 10] = [1, 2, 0x3f, 0x40, 0x80, 0x1fff, 0x2000, 0x8080, 0xf_ffff, 0x10_0000];

    fn judge(before: &[u8], length: usize, after: &[u8]) -> bool {
        let record = [&[0; 4], before, &vec![0xff; length], after].concat().into_boxed_slice();
        // SAFETY: the buffer is laid out as a fetched record is.
        unsafe { is_bare(record.as_ptr().add(4 + before.len()), length) }
    }

    fn varint(length: usize) -> Vec<u8> {
        let groups = std::iter::successors(Some(length * 2), |rest| Some(rest >> 7).filter(|rest| *rest > 0));
        groups.map(|rest| (rest & 0x7f) as u8 | if rest > 0x7f { 0x80 } else { 0 }).collect()
    }

    #[test]
    fn a_record_is_bare_if_it_counts_no_headers() {
        for length in LENGTHS {
            assert!(judge(&varint(length), length, &[0]), "{length}");
            assert!(!judge(&varint(length), length, &[2, 2, b'h', 1]), "{length}");
        }
    }

    #[test]
    fn nothing_is_read_after_a_value_in_the_old_format() {
        for length in LENGTHS {
            assert!(!judge(&u32::try_from(length).unwrap().to_be_bytes(), length, &[0]), "{length}");
        }
    }
}
