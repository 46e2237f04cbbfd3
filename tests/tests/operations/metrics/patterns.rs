//! The metrics of a route with a pattern.

use karafka_core::prelude::*;
use karafka_pro::prelude::*;

use super::{Prometheus, SECOND, scripted, start};

#[tokio::test]
async fn found_topics_count_under_the_routes_name_and_a_deleted_one_leaves_no_series() {
    let prometheus = Prometheus::install();
    let harness = start(scripted().matching(r"shop\..+").virtual_partitions(VirtualPartitions::by_key())).await;
    for topic in ["shop.kept", "shop.gone"] {
        harness.create_topic(topic).await;
        harness.send(Record::to(topic).payload("good")).await;
    }
    harness.advance(SECOND).await;
    harness.send(Record::to("shop.kept").payload("good")).await;
    prometheus.assert("messages_fetched_total", "topic=orders", 3);
    prometheus.assert("messages_handled_total", "topic=orders", 3);
    prometheus.assert("partition_committed_offset", "topic=shop.gone partition=0", 1);

    harness.delete_topic("shop.gone").await;
    harness.advance(SECOND).await;
    harness.send(Record::to("shop.kept").payload("good")).await;
    assert_eq!(prometheus.values("partitions", "topic=orders").iter().sum::<f64>(), 1.0);
    let text = prometheus.text();
    let left: Vec<_> = text.lines().filter(|line| line.contains("shop.gone") && !line.ends_with(" NaN")).collect();
    assert_eq!(left, [""; 0]);
}
