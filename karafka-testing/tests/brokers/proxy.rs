//! The proxy's faults, and that no client finds a way around it.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use karafka_testing::{ApiKey, BrokerError, EmbeddedBroker, Kafka, Proxy};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::producer::{BaseProducer, BaseRecord};
use rdkafka::{Message, Offset, TopicPartitionList};

use crate::clients::{TIMEOUT, commit, config, produce, send};

/// `ApiVersions` version 0, with correlation id 7 and no client id.
const REQUEST: [u8; 14] = [0, 0, 0, 10, 0, 18, 0, 0, 0, 0, 0, 7, 0xff, 0xff];

fn until(what: &str, mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < TIMEOUT, "never saw that {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn ask(proxy: &Proxy) -> TcpStream {
    let mut socket = TcpStream::connect(proxy.brokers()).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket.write_all(&REQUEST).unwrap();
    socket
}

fn response(socket: &mut TcpStream) -> Result<(), ErrorKind> {
    let mut size = [0; 4];
    socket.read_exact(&mut size).map_err(|error| error.kind())?;
    socket.read_exact(&mut vec![0; u32::from_be_bytes(size) as usize]).map_err(|error| error.kind())
}

#[test]
fn a_reset_ends_the_connections_of_one_proxy_only() {
    let broker = EmbeddedBroker::start().unwrap();
    let [cut, spared] = [(); 2].map(|()| Proxy::start(broker.brokers()).unwrap());
    let (mut first, mut second) = (ask(&cut), ask(&spared));
    assert_eq!((response(&mut first), response(&mut second)), (Ok(()), Ok(())));

    cut.reset();
    assert_eq!((cut.connections(), spared.connections()), (0, 1));
    assert_eq!(response(&mut first), Err(ErrorKind::ConnectionReset));
    assert_eq!(response(&mut ask(&cut)), Ok(()));
    second.write_all(&REQUEST).unwrap();
    assert_eq!(response(&mut second), Ok(()));
}

#[test]
fn a_black_hole_answers_neither_open_nor_new_connections() {
    let broker = EmbeddedBroker::start().unwrap();
    let proxy = Proxy::start(broker.brokers()).unwrap();
    let (mut open, mut idle) = (ask(&proxy), ask(&proxy));
    assert_eq!((response(&mut open), response(&mut idle)), (Ok(()), Ok(())));

    proxy.black_hole();
    // More than the sockets can buffer, so the proxy has read some of it when this returns.
    open.write_all(&REQUEST.repeat(4_000_000)).unwrap();
    let mut new = ask(&proxy);
    until("the new connection was accepted", || proxy.connections() == 3);

    proxy.heal();
    assert_eq!([response(&mut open), response(&mut new)], [Err(ErrorKind::ConnectionReset); 2]);
    idle.write_all(&REQUEST).unwrap();
    assert_eq!(response(&mut idle), Ok(()));
}

#[test]
fn a_held_response_comes_after_healing_and_is_lost_in_a_reset() {
    let broker = EmbeddedBroker::start().unwrap();
    let proxy = Proxy::start(broker.brokers()).unwrap();
    proxy.hold_responses();
    let mut lost = ask(&proxy);
    until("a response was held", || proxy.held_responses() == 1);
    proxy.reset();
    assert_eq!(response(&mut lost), Err(ErrorKind::ConnectionReset));

    let mut late = ask(&proxy);
    until("a response was held", || proxy.held_responses() == 1);
    proxy.heal();
    assert_eq!(response(&mut late), Ok(()));
}

#[test]
fn a_request_takes_effect_while_its_response_is_held() {
    let broker = EmbeddedBroker::start().unwrap();
    broker.create_topic("orders", 1).unwrap();
    let proxy = Proxy::start(broker.brokers()).unwrap();
    proxy.hold_responses_to(ApiKey::OffsetCommit);
    std::thread::scope(|scope| {
        let committing = scope.spawn(|| commit(&proxy.brokers(), "g", "orders", 5));
        until("the commit's response was held", || proxy.held_responses() == 1);
        assert_eq!(broker.committed("g", "orders", 0).unwrap(), Some(5));
        assert!(!committing.is_finished());
        proxy.heal();
        committing.join().unwrap().unwrap();
    });
}

#[test]
fn an_address_without_a_port_is_refused() {
    assert!(matches!(Proxy::start("127.0.0.1"), Err(BrokerError::Invalid { .. })));
}

/// Sends a request in the flexible encoding, and returns the response.
fn exchange(address: &str, key: ApiKey, version: i16, body: &[&[u8]]) -> Vec<u8> {
    let header: [&[u8]; 3] = [&(key as i16).to_be_bytes(), &version.to_be_bytes(), &[0, 0, 0, 7, 0xff, 0xff, 0]];
    let request = [header.concat(), body.concat()].concat();
    let mut socket = TcpStream::connect(address).unwrap();
    socket.write_all(&[&(request.len() as u32).to_be_bytes(), &request[..]].concat()).unwrap();
    let mut size = [0; 4];
    socket.read_exact(&mut size).unwrap();
    let mut response = vec![0; u32::from_be_bytes(size) as usize];
    socket.read_exact(&mut response).unwrap();
    response
}

/// An address as responses encode it.
fn encoded(address: &str) -> Vec<u8> {
    let (host, port) = address.split_once(':').unwrap();
    [host.as_bytes(), &port.parse::<i32>().unwrap().to_be_bytes()].concat()
}

fn position(of: &[u8], among: &[u8]) -> Option<usize> {
    among.windows(of.len()).position(|window| window == of)
}

#[test]
#[ignore = "needs Java; run tests/run"]
fn no_client_finds_a_way_around_the_proxy() {
    // It sends the newest versions of the requests.
    let kafka =
        Kafka::builder().version(Kafka::VERSION).brokers(2).config("default.replication.factor", "1").start().unwrap();
    kafka.create_topic("orders", 1).unwrap();
    let brokers = kafka.brokers();
    let direct: Vec<_> = brokers.split(',').collect();
    // The proxy finds the second broker itself.
    let proxy = Proxy::start(direct[0]).unwrap();
    let proxied = proxy.brokers();
    let proxied: Vec<_> = proxied.split(',').collect();

    // A broker that is asked for another's partition names that leader.
    let leader = kafka.leader("orders", 0).unwrap();
    let metadata = exchange(proxied[0], ApiKey::Metadata, 12, &[&[0, 0, 0, 0]]);
    let topic_id = &metadata[position(b"orders", &metadata).unwrap() + 6..][..16];
    let fetch_limits = [0, 1, 1_000_000].map(i32::to_be_bytes).concat();
    let no_session = [0, 0, 0, 0, 0, 0xff, 0xff, 0xff, 0xff];
    let from_start: [&[u8]; 5] = [&[0; 4], &[0xff; 4], &[0; 8], &[0xff; 4 + 8], &1000_i32.to_be_bytes()];
    let fetch: [&[u8]; 7] = [&fetch_limits, &no_session, &[2], topic_id, &[2], &from_start.concat(), &[0, 0, 1, 1, 0]];
    let fetched = exchange(proxied[1 - leader], ApiKey::Fetch, 16, &fetch);
    for response in [&metadata, &fetched] {
        assert!(position(&encoded(proxied[leader]), response).is_some(), "{response:?}");
        assert!(direct.iter().all(|broker| position(&encoded(broker), response).is_none()), "{response:?}");
    }

    // A payload that looks like a broker's address is left as it is.
    let producer: BaseProducer = config(&proxy.brokers(), &[]).create().unwrap();
    producer.send(BaseRecord::<(), _>::to("orders").payload(&encoded(direct[0]))).unwrap();
    let consumer: BaseConsumer = config(&proxy.brokers(), &[("group.id", "g")]).create().unwrap();
    let mut start = TopicPartitionList::new();
    start.add_partition_offset("orders", 0, Offset::Offset(0)).unwrap();
    consumer.assign(&start).unwrap();
    assert_eq!(consumer.poll(TIMEOUT).unwrap().unwrap().payload().unwrap(), encoded(direct[0]));

    // Each of these responses is held only if its connection goes through the proxy.
    let is_held = |request, ask: &dyn Fn()| {
        proxy.heal();
        until("the earlier responses were delivered", || proxy.held_responses() == 0);
        proxy.hold_responses_to(request);
        ask();
        until(&format!("the response to {request:?} was held"), || proxy.held_responses() > 0);
    };
    is_held(ApiKey::Fetch, &|| {});
    is_held(ApiKey::Produce, &|| producer.send(BaseRecord::<(), _>::to("orders").payload("held")).unwrap());
    is_held(ApiKey::OffsetCommit, &|| consumer.commit(&start, CommitMode::Async).unwrap());

    proxy.black_hole();
    produce(&brokers, "orders", 1, 10);
    assert_eq!(kafka.end_offset("orders", 0).unwrap(), 3);
    proxy.heal();
    send(&producer, "orders", 1, 10);
    assert_eq!(kafka.end_offset("orders", 0).unwrap(), 4);
}
