//! A schema registry for tests.

mod store;

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{Path, State};
use axum::http::{Method, StatusCode};
use karafka_core::Failure;
use karafka_core::extension::Pending;
use karafka_core::schema::{
    RegistryRequest, RegistryResponse, RegistryTransport, SchemaRegistry, SchemaRegistryBuilder,
};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::oneshot;

use self::store::{Answer, Store, refusal};
use crate::error::{BrokerError, Result};

/// A schema registry in memory, with ids, GUIDs and references. It doesn't check compatibility. Clones share it.
///
/// Its [clients](Self::client) use no network, so they work on a [`Harness`](crate::Harness)'s virtual time.
///
/// ```
/// use karafka_core::prelude::*;
/// use karafka_core::schema::{Schema, SchemaRegistry};
/// use karafka_testing::{Harness, TestRegistry};
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Failure> {
/// let registry = TestRegistry::new();
/// let client = registry.client().build()?;
/// client.register("names-value", &Schema::avro(r#""string""#)).await?;
///
/// let greet = async |client: SchemaRegistry, message: Message, _: Context| {
///     println!("hello, {}", client.decode::<String>(&message).await?);
///     Ok(())
/// };
/// let harness = Harness::new(Route::each_with("names", client.clone(), greet)).await;
/// harness.send(client.encode(Record::to("names"), "Ada").await?).await;
/// harness.assert_committed(0, 1);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
pub struct TestRegistry(Arc<Shared>);

#[derive(Debug, Default)]
struct Shared(Mutex<Inner>);

#[derive(Debug, Default)]
struct Inner {
    store: Store,
    status: Option<u16>,
    delay: Duration,
    requests: Vec<String>,
}

impl Shared {
    async fn answer(&self, path: &[&str], body: Option<&Value>) -> Answer {
        let delay = {
            let mut inner = self.0.lock();
            inner.requests.push(format!("{} /{}", if body.is_some() { "POST" } else { "GET" }, path.join("/")));
            inner.delay
        };
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        let mut inner = self.0.lock();
        match inner.status {
            Some(status) => refusal(status.into(), "the test has made it fail"),
            None => inner.store.answer(path, body),
        }
    }
}

impl RegistryTransport for Shared {
    fn send(self: Arc<Self>, request: RegistryRequest) -> Pending<std::result::Result<RegistryResponse, Failure>> {
        Box::pin(async move {
            let (status, body) =
                self.answer(&Vec::from_iter(request.path.iter().map(String::as_str)), request.body.as_ref()).await;
            Ok((status, body.to_string().into_bytes()))
        })
    }
}

impl TestRegistry {
    /// One without schemas.
    pub fn new() -> Self {
        Self::default()
    }

    /// Starts a client with an empty cache. Its URL, credentials and timeout have no effect.
    pub fn client(&self) -> SchemaRegistryBuilder {
        SchemaRegistry::builder("").transport(Arc::clone(&self.0) as _)
    }

    /// Answers every request with this HTTP status, such as 503, 429 or 401, until [`heal`](Self::heal).
    pub fn fail_with(&self, status: u16) {
        self.0.0.lock().status = Some(status);
    }

    /// Makes each answer take this long, until [`heal`](Self::heal).
    pub fn delay(&self, delay: Duration) {
        self.0.0.lock().delay = delay;
    }

    /// Ends the failures and the delay.
    pub fn heal(&self) {
        let mut inner = self.0.0.lock();
        (inner.status, inner.delay) = Default::default();
    }

    /// The requests so far, such as `GET /schemas/ids/1`.
    pub fn requests(&self) -> Vec<String> {
        self.0.0.lock().requests.clone()
    }

    /// The subjects, sorted.
    pub fn subjects(&self) -> Vec<String> {
        self.0.0.lock().store.subjects()
    }

    /// Serves it over HTTP on loopback too, for other processes, until the server is dropped.
    ///
    /// # Errors
    /// If no port or no thread is to be had.
    pub fn serve(&self) -> Result<RegistryServer> {
        self.start_server().map_err(BrokerError::io("serve a schema registry"))
    }

    fn start_server(&self) -> std::io::Result<RegistryServer> {
        let (socket, (stop, stopped)) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?, oneshot::channel::<()>());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let url = format!("http://{}", socket.local_addr()?);
        socket.set_nonblocking(true)?;
        let listener = {
            let _context = runtime.enter();
            tokio::net::TcpListener::from_std(socket)?
        };
        let router = axum::Router::new().route("/{*path}", axum::routing::any(respond)).with_state(self.clone());
        runtime.spawn(axum::serve(listener, router).into_future());
        std::thread::Builder::new().name("karafka-registry".into()).spawn(move || _ = runtime.block_on(stopped))?;
        Ok(RegistryServer { url, _stop: stop })
    }
}

async fn respond(
    State(registry): State<TestRegistry>,
    Path(path): Path<String>,
    method: Method,
    body: Bytes,
) -> (StatusCode, axum::Json<Value>) {
    // A subject may have slashes, as the path of a `.proto` file does.
    let path = match path.strip_prefix("subjects/").map(|rest| (rest, rest.rsplit_once("/versions"))) {
        Some((_, Some((subject, rest)))) => {
            ["subjects", subject, "versions"].into_iter().chain(rest.strip_prefix('/')).collect()
        }
        Some((subject, None)) => vec!["subjects", subject],
        None => Vec::from_iter(path.split('/')),
    };
    let body = (method == Method::POST).then(|| serde_json::from_slice(&body).unwrap_or_default());
    let (status, answer) = registry.0.answer(&path, body.as_ref()).await;
    (StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR), axum::Json(answer))
}

/// A [`TestRegistry`] on a port. Dropping it ends the server.
#[derive(Debug)]
pub struct RegistryServer {
    url: String,
    _stop: oneshot::Sender<()>,
}

impl RegistryServer {
    /// Its URL, such as `http://127.0.0.1:40123`.
    pub fn url(&self) -> &str {
        &self.url
    }
}
