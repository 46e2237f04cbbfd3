//! Copies a fetched message's headers.

use std::ffi::{CStr, c_char, c_void};
use std::mem::offset_of;
use std::ptr;

use super::version::is_checked;
use super::{bytes, sys};
use crate::message::ChunkBuilder;

const NO_HEADERS: i32 = -156;

/// How librdkafka keeps each header. Its calls give a name as a C
/// string, which would end at a NUL, though Kafka allows those.
#[repr(C)]
struct Stored {
    serialised_size: usize,
    value_size: usize,
    name_size: usize,
    value: *const c_void,
    name: [c_char; 0],
}

/// Adds them to the chunk's last message. Returns false if librdkafka refuses to read them.
///
/// # Safety
/// `message` must be live, not an error, and used by no other thread.
pub(super) unsafe fn copy(message: *const sys::rd_kafka_message_t, chunk: &mut ChunkBuilder) -> bool {
    // SAFETY: the caller's promise. The headers live as long as the message.
    unsafe {
        let mut headers = ptr::null_mut();
        let code = sys::rd_kafka_message_headers(message, &raw mut headers) as i32;
        if code != 0 {
            return code == NO_HEADERS;
        }
        let (mut name, mut value, mut length, mut index) = (ptr::null(), ptr::null(), 0, 0);
        while sys::rd_kafka_header_get_all(headers, index, &raw mut name, &raw mut value, &raw mut length) as i32 == 0 {
            chunk.push_header(whole_name(name, value, length), bytes(value.cast(), length));
            index += 1;
        }
        true
    }
}

/// # Safety
/// The arguments must be those that librdkafka gave for one live header.
unsafe fn whole_name<'a>(name: *const c_char, value: *const c_void, value_size: usize) -> &'a [u8] {
    // SAFETY: in the checked version the name is the last field of a `Stored`, in one allocation with
    // it and with all its bytes. In any, it ends in a NUL.
    unsafe {
        let stored = is_checked().then(|| name.byte_sub(offset_of!(Stored, name)).cast::<Stored>().read());
        match stored.filter(|stored| (stored.value, stored.value_size) == (value, value_size)) {
            Some(stored) => std::slice::from_raw_parts(name.cast(), stored.name_size),
            None => CStr::from_ptr(name).to_bytes(),
        }
    }
}
