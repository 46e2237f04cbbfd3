//! An app with a server in front of it, and a client for that.

use std::net::SocketAddr;
use std::time::Duration;

use karafka_core::http::{Http, Server};
use karafka_core::prelude::*;
use karafka_core::{AppBuilder, Running};
use karafka_testing::EmbeddedBroker;
use karafka_tests::{TIMEOUT, eventually};
use serde_json::Value;
use ureq::http::{HeaderMap, Request};

pub(crate) const HOUR: Duration = Duration::from_secs(3600);
pub(crate) const TOKEN: &str = "open-sesame";
/// Markup, a script's end, a terminal escape, a line break and a change of direction.
pub(crate) const HOSTILE: &str = "</script><img src=x onerror=\"window.ran=1\">\x1b[2J\n\u{202e}'&";

pub(crate) fn free_port() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) text: String,
}

impl Answer {
    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        assert_eq!(self.headers["content-type"], "application/json", "{self:?}");
        serde_json::from_str(&self.text).unwrap()
    }

    #[track_caller]
    pub(crate) fn assert_refusal(&self, status: u16, code: &str, says: &str) {
        let body = self.json();
        assert_eq!((self.status, body["code"].as_str()), (status, Some(code)), "{body}");
        assert!(body["error"].as_str().unwrap().contains(says), "{body} should say {says:?}");
    }
}

pub(crate) async fn request(method: &str, url: &str, authorization: Option<&str>) -> Answer {
    request_with(method, url, authorization.map(|value| ("Authorization", value)).as_slice()).await
}

/// It runs on a thread that tokio doesn't know of, so that a paused clock goes on meanwhile.
pub(crate) async fn request_with(method: &str, url: &str, headers: &[(&str, &str)]) -> Answer {
    let request = Request::builder().method(method).uri(url);
    let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
    let (request, (sender, answer)) = (request.body(()).unwrap(), tokio::sync::oneshot::channel());
    std::thread::spawn(move || {
        let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let (head, mut body) =
            config.timeout_global(Some(TIMEOUT)).build().new_agent().run(request).unwrap().into_parts();
        sender.send(Answer {
            status: head.status.as_u16(),
            headers: head.headers,
            text: body.read_to_string().unwrap(),
        })
    });
    answer.await.expect("the server answers")
}

pub(crate) struct Service {
    pub(crate) running: Running,
    pub(crate) server: Server,
}

impl Service {
    /// With commands on.
    pub(crate) async fn start(app: AppBuilder) -> Self {
        Self::with(Http::new().token(TOKEN), app).await
    }

    pub(crate) async fn with(http: Http, app: AppBuilder) -> Self {
        let running = start(app).await;
        Self { server: http.address(free_port()).serve(running.handle()).await.unwrap(), running }
    }

    pub(crate) fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.server.address())
    }

    /// With the token.
    pub(crate) async fn get(&self, path: &str) -> Answer {
        request("GET", &self.url(path), Some(&format!("Bearer {TOKEN}"))).await
    }

    /// Posts to `/partitions/{rest}`, with the token.
    pub(crate) async fn command(&self, rest: &str) -> Answer {
        request("POST", &self.url(&format!("/partitions/{rest}")), Some(&format!("Bearer {TOKEN}"))).await
    }

    /// Waits until a path gives a status code.
    pub(crate) async fn answers(&self, path: &str, status: u16) -> Answer {
        let look = async || Some(self.get(path).await).filter(|answer| answer.status == status);
        eventually(&format!("{path} to give {status}"), look).await
    }

    /// Waits until `/status` lists a partition that is as wanted.
    pub(crate) async fn lists(&self, what: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        let look =
            async || self.get("/status").await.json()["partitions"].as_array()?.iter().find(|at| wanted(at)).cloned();
        eventually(what, look).await
    }

    pub(crate) async fn reaches(&self, partition: i32, state: &str) -> Value {
        let what = format!("partition {partition} to be {state}");
        self.lists(&what, |at| at["partition"] == partition && at["state"] == state).await
    }

    /// Writes messages to a partition of `orders`, each a key and a payload.
    pub(crate) async fn write(&self, partition: i32, messages: &[(&str, &str)]) {
        for (key, payload) in messages {
            let record = Record::to("orders").partition(partition).key(*key).payload(*payload);
            self.running.handle().producer().send(record).await.unwrap();
        }
    }

    pub(crate) async fn stop(self) {
        self.running.stop().await.unwrap();
    }
}

pub(crate) async fn start(app: AppBuilder) -> Running {
    app.build().unwrap().start().await.unwrap()
}

/// An embedded broker with the topic `orders`, and the app `shop` on it.
pub(crate) fn shop(partitions: i32) -> (EmbeddedBroker, AppBuilder) {
    let broker = EmbeddedBroker::start().unwrap();
    broker.create_topic("orders", partitions).unwrap();
    let app = App::builder("shop").brokers(broker.brokers()).commit_interval(Duration::from_millis(50));
    (broker, app)
}

/// Handles `orders`. The payload `bad` fails for good, with an error that quotes the key, and
/// `later` fails for now.
pub(crate) fn orders() -> Route {
    let route = Route::each("orders", |message: Message, _| async move {
        let key = String::from_utf8_lossy(message.key().unwrap_or_default());
        match message.text()? {
            "bad" => Err(Failure::permanent(format!("no customer {key}"))),
            "later" => Err("the database is away".into()),
            _ => Ok(()),
        }
    });
    route.backoff(Backoff::fixed(HOUR))
}

/// Serves a user's own router until the test ends, and returns its URL.
pub(crate) async fn mount(router: axum::Router) -> String {
    let listener = tokio::net::TcpListener::bind(free_port()).await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, router).into_future());
    url
}
