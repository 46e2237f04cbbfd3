//! OpenSSL's exit handler.

/// Keeps OpenSSL from freeing its state when the process exits. A client that was abandoned at a
/// deadline, or is still closing, would go on using it.
pub(super) fn prepare() {
    #[cfg(feature = "tls")]
    {
        use std::ffi::c_int;

        const NO_ATEXIT: u64 = 0x0008_0000;
        unsafe extern "C" {
            fn OPENSSL_init_crypto(options: u64, settings: *const std::ffi::c_void) -> c_int;
        }
        // SAFETY: it may be called any number of times, from any thread, and without settings.
        unsafe { OPENSSL_init_crypto(NO_ATEXIT, std::ptr::null()) };
    }
}
