//! Cuts what we don't read out of librdkafka's statistics, before they are parsed.
//!
//! A report describes every partition of each subscribed topic twice, whoever owns it. Searching
//! past those is far cheaper than parsing them.

use memchr::memmem::{find, find_iter, rfind};

const BY_BROKER: &[u8] = br#""toppars":{ "#;
const BY_TOPIC: &[u8] = br#""partitions":{ "#;
const ASSIGNED: &[u8] = br#""desired":true"#;
/// librdkafka's placeholder partition, which ends each topic's list.
const LAST: &[u8] = br#""-1": {"#;

/// `None` if the report isn't laid out as expected.
pub(super) fn prune(report: &[u8]) -> Option<Vec<u8>> {
    let (mut brokers, mut topics) = report.split_at(find(report, br#""topics":{ "#)?);
    let mut kept = Vec::new();
    while let Some(at) = find(brokers, BY_BROKER) {
        let (before, list) = brokers.split_at(at + BY_BROKER.len());
        kept.extend_from_slice(before);
        brokers = if list.starts_with(b"}") { list } else { &list[find(list, b"} }")? + 2..] };
    }
    kept.extend_from_slice(brokers);
    while let Some(at) = find(topics, BY_TOPIC) {
        let (before, rest) = topics.split_at(at + BY_TOPIC.len());
        let (list, after) = rest.split_at(find(rest, LAST)?);
        kept.extend_from_slice(before);
        for found in find_iter(list, ASSIGNED) {
            let name_end = rfind(&list[..found], br#"": {"#)?;
            let (start, end) =
                (memchr::memrchr(b'"', &list[..name_end])?, found + memchr::memchr(b'}', &list[found..])?);
            kept.extend_from_slice(&list[start..=end]);
            kept.push(b',');
        }
        topics = after;
    }
    kept.extend_from_slice(topics);
    Some(kept)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// Spaced as librdkafka writes it. Partition 1 is ours.
    fn report(partitions: i32) -> String {
        let by_broker =
            (0..partitions).map(|number| format!(r#""t-{number}": {{ "topic":"t", "partition":{number}}} "#));
        let by_topic = (0..partitions)
            .chain([-1])
            .map(|number| format!(r#""{number}": {{ "partition":{number}, "desired":{}, "n": 7 }} "#, number == 1));
        let [by_broker, by_topic] =
            [by_broker.collect::<Vec<_>>(), by_topic.collect()].map(|entries| entries.join(", "));
        let brokers = format!(r#""a": {{ "toppars":{{ }} }} , "b": {{ "state":"UP", "toppars":{{ {by_broker}}} }} "#);
        format!(
            r#"{{ "brokers":{{ {brokers}}}, "topics":{{ "t": {{ "partitions":{{ {by_topic}}} }} }} , "rx_bytes":9}}"#
        )
    }

    #[test]
    fn what_is_parsed_does_not_grow_with_the_partitions_of_others() {
        let pruned = prune(report(5000).as_bytes()).unwrap();
        assert_eq!(Some(&pruned), prune(report(2).as_bytes()).as_ref());
        let partitions =
            json!({"1": {"partition": 1, "desired": true, "n": 7}, "-1": {"partition": -1, "desired": false, "n": 7}});
        let brokers = json!({"a": {"toppars": {}}, "b": {"state": "UP", "toppars": {}}});
        let expected = json!({"brokers": brokers, "topics": {"t": {"partitions": partitions}}, "rx_bytes": 9});
        assert_eq!(serde_json::from_slice::<Value>(&pruned).unwrap(), expected);
    }

    #[test]
    fn another_layout_is_left_alone() {
        assert_eq!(prune(report(2).replace(' ', "").as_bytes()), None);
    }
}
