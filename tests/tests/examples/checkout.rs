//! The `checkout` example: its own command, and a deploy under load.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use karafka_core::prelude::*;
use karafka_testing::TestRegistry;
use karafka_tests::{Fixture, Log, TIMEOUT, eventually, until};
use parking_lot::RwLock;

use crate::process::Server;
use crate::{build, output_of};

static CHECKOUT: LazyLock<PathBuf> = LazyLock::new(|| build("checkout"));

/// The server has begun on the request once it asks for the body, so that is what a load balancer's list protects.
fn post(balancer: &RwLock<Option<String>>, id: &str) -> Option<String> {
    let body = format!(r#"{{"id": "{id}", "customer": "{id}", "cents": 100}}"#);
    let address = balancer.read();
    let mut stream = TcpStream::connect(address.as_ref()?).unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    let head = "POST /orders HTTP/1.1\r\nhost: checkout\r\ntenant: north\r\ncontent-type: application/json\r\nexpect: 100-continue";
    write!(stream, "{head}\r\ncontent-length: {}\r\n\r\n", body.len()).unwrap();
    let mut lines =
        BufReader::new(stream.try_clone().unwrap()).lines().map_while(Result::ok).filter(|line| !line.is_empty());
    assert_eq!(lines.next().unwrap(), "HTTP/1.1 100 Continue");
    drop(address);
    // Some bodies take longer than the consumer needs to stop.
    std::thread::sleep(Duration::from_millis(if id.starts_with('0') { 1500 } else { 10 }));
    stream.write_all(body.as_bytes()).unwrap();
    Some(lines.next().unwrap_or_default())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java; run tests/run"]
async fn a_deploy_under_load_fails_no_request_and_each_order_gets_its_invoice() {
    let (fixture, registry) = (Fixture::new(1), TestRegistry::new());
    let (site, run) = (registry.serve().unwrap(), format!("-{}-", fixture.group));
    let checkout = |args: &str| {
        let mut command = Command::new(&*CHECKOUT);
        command
            .args(args.split(' '))
            .args(["--config", concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/checkout/checkout.toml")]);
        command.env_remove("KARAFKA_BROKERS").env_remove("RUST_LOG").env("BROKERS", fixture.kafka.brokers());
        command.env("REGISTRY_URL", site.url()).env("KARAFKA_CHECKOUT_LISTEN", "127.0.0.1:0");
        command.env("KARAFKA_CONSUMER_KAFKA_HEARTBEAT_INTERVAL_MS", "200");
        command
    };
    let help = output_of(&mut checkout("--help"));
    assert!(["Takes orders", "register", "server", "dlq"].iter().all(|word| help.contains(word)), "{help}");
    assert!(
        output_of(&mut checkout("info")).split_whitespace().collect::<String>().contains("parallel_keys.concurrency50")
    );
    output_of(&mut checkout("topics migrate --yes"));
    assert!(output_of(&mut checkout("register")).contains("checkout.invoices has schema 2"));
    let start = async || {
        let server = Server::start(&mut checkout("server"));
        let address = |line: &String| Some(line.split_once("taking orders at ")?.1.trim().to_owned());
        (eventually("the API's address", async || server.log.pick(address).pop()).await, server)
    };

    let ((address, mut server), answers) = (start().await, Log::default());
    let balancer = Arc::new(RwLock::new(Some(address)));
    let clients = Vec::from_iter((0..8).map(|client| {
        let (balancer, answers, run) = (Arc::clone(&balancer), answers.clone(), run.clone());
        let ids = (0..).map(move |number| format!("{client}{run}{number}"));
        std::thread::spawn(move || {
            ids.map_while(|id| Some((post(&balancer, &id)?, id))).for_each(|it| answers.push(it))
        })
    }));
    for _ in 0..2 {
        let (before, (address, next)) = (answers.len(), start().await);
        until("more orders", || answers.len() > before + 100).await;
        *balancer.write() = Some(address);
        assert_eq!(std::mem::replace(&mut server, next).terminate().await, Some(0));
    }
    *balancer.write() = None;
    clients.into_iter().for_each(|client| client.join().unwrap());
    assert_eq!(
        answers.pick(|(status, id)| (status != "HTTP/1.1 202 Accepted").then(|| format!("{id}: {status}"))),
        [""; 0]
    );

    // A cluster that is shared may have an earlier run's invoices.
    let (client, invoiced) = (registry.client().build().unwrap(), Log::default());
    let note = async |(client, invoiced): (karafka_core::schema::SchemaRegistry, Log<String>),
                      invoice: Message,
                      _: Context| {
        invoiced.push(client.decode::<serde_json::Value>(&invoice).await?["order"].as_str().unwrap().to_owned());
        Ok(())
    };
    let reader = fixture.app().route(Route::each_with("checkout.invoices", (client, invoiced.clone()), note));
    let (reader, ordered) = (reader.build().unwrap().start().await.unwrap(), answers.pick(|(_, id)| Some(id.clone())));
    until("each order's invoice", || {
        BTreeSet::from_iter(invoiced.all()).is_superset(&ordered.iter().cloned().collect())
    })
    .await;
    reader.stop().await.unwrap();
    assert_eq!(server.terminate().await, Some(0));
}
