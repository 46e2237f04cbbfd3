//! Gives each of librdkafka's TLS connections the certificates that are on disk at that moment.
//!
//! librdkafka reads them once, and doesn't give out its `SSL_CTX`. A new client in its place would lose the group's
//! membership and the producer's sequence numbers. But OpenSSL tells of each context that is made, so the one that is made
//! while this thread creates a client gets a callback for its handshakes.

use std::cell::Cell;
use std::ffi::{c_int, c_long, c_void};
use std::ptr;
use std::sync::LazyLock;

use foreign_types::ForeignTypeRef;
use openssl::ssl::SslRef;
use openssl_sys::{CRYPTO_EX_DATA, SSL, SSL_CTX};

use crate::kafka::tls::TlsFiles;
use crate::model::failure::Failure;

const SSL_CB_HANDSHAKE_START: c_int = 0x10;
const CRYPTO_EX_INDEX_SSL_CTX: c_int = 1;

type OnNew = unsafe extern "C" fn(*mut SSL_CTX, *mut c_void, *mut CRYPTO_EX_DATA, c_int, c_long, *mut c_void);

#[allow(clashing_extern_declarations, reason = "the bindings' callbacks differ between OpenSSL's versions")]
unsafe extern "C" {
    fn CRYPTO_get_ex_new_index(
        class: c_int,
        argl: c_long,
        argp: *mut c_void,
        on_new: OnNew,
        on_dup: *const c_void,
        on_free: *const c_void,
    ) -> c_int;
    fn CRYPTO_set_ex_data(data: *mut CRYPTO_EX_DATA, index: c_int, value: *mut c_void) -> c_int;
    fn SSL_CTX_set_info_callback(context: *mut SSL_CTX, callback: unsafe extern "C" fn(*mut SSL, c_int, c_int));
    fn SSL_certs_clear(ssl: *mut SSL);
}

thread_local! {
    static CREATING: Cell<*const TlsFiles> = const { Cell::new(ptr::null()) };
}

// SAFETY: the callback has the type that OpenSSL expects, and the others may be null.
static INDEX: LazyLock<c_int> = LazyLock::new(|| unsafe {
    CRYPTO_get_ex_new_index(CRYPTO_EX_INDEX_SSL_CTX, 0, ptr::null_mut(), on_new_context, ptr::null(), ptr::null())
});

/// # Safety
/// `files` must outlive the client that `create` makes.
pub(super) unsafe fn renewing<T>(files: &TlsFiles, create: impl FnOnce() -> T) -> T {
    LazyLock::force(&INDEX);
    CREATING.set(files);
    let created = create();
    CREATING.set(ptr::null());
    created
}

unsafe extern "C" fn on_new_context(
    context: *mut SSL_CTX,
    _: *mut c_void,
    data: *mut CRYPTO_EX_DATA,
    index: c_int,
    _: c_long,
    _: *mut c_void,
) {
    let files = CREATING.try_with(Cell::get).unwrap_or(ptr::null());
    // SAFETY: OpenSSL is making the context, and no other thread has it yet.
    unsafe {
        if !files.is_null() && CRYPTO_set_ex_data(data, index, files.cast_mut().cast()) == 1 {
            SSL_CTX_set_info_callback(context, on_progress);
        }
    }
}

unsafe extern "C" fn on_progress(ssl: *mut SSL, event: c_int, _: c_int) {
    if event != SSL_CB_HANDSHAKE_START {
        return;
    }
    // SAFETY: the connection belongs to this thread. Its context has the files, which outlive the client.
    let (ssl, files) = unsafe {
        let files = openssl_sys::SSL_CTX_get_ex_data(openssl_sys::SSL_get_SSL_CTX(ssl), *INDEX);
        (SslRef::from_ptr_mut(ssl), &*files.cast::<TlsFiles>())
    };
    // A panic must not unwind into C.
    let _ = Failure::catch(|| {
        if let Err(error) = renew(ssl, files) {
            tracing::warn!(target: "karafka", "cannot use the renewed TLS files: {error}");
        }
        // OpenSSL would take an error that is left in this thread's queue for the handshake's.
        drop(openssl::error::ErrorStack::get());
    });
}

fn renew(ssl: &mut SslRef, files: &TlsFiles) -> Result<(), Failure> {
    if let Some(authorities) = files.authorities()? {
        // SAFETY: both are live, and with 1 the connection takes a reference of its own.
        unsafe {
            let store = authorities.store.as_ptr().cast();
            openssl_sys::SSL_ctrl(ssl.as_ptr(), openssl_sys::SSL_CTRL_SET_VERIFY_CERT_STORE, 1, store);
        }
    }
    if let Some(identity) = files.identity()?
        && let Some((own, issuers)) = identity.chain.split_first()
    {
        // SAFETY: the connection is live.
        unsafe { SSL_certs_clear(ssl.as_ptr()) };
        ssl.set_certificate(own).and_then(|()| ssl.set_private_key(&identity.key))?;
        issuers.iter().try_for_each(|issuer| ssl.add_chain_cert(issuer.clone()))?;
    }
    Ok(())
}
