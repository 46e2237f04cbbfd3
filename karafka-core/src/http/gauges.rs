//! The framework's gauges, which come and go with its partitions.
//!
//! The exporter can only drop gauges after an idle timeout. That would also drop a user's gauges that are set once, and
//! permanently disconnect any handle that is still held.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use metrics::atomics::AtomicU64;
use metrics::{Gauge, Key, SharedString};
use metrics_exporter_prometheus::LabelSet;
use metrics_exporter_prometheus::formatting::{
    sanitize_metric_name, write_help_line, write_metric_line, write_type_line,
};
use parking_lot::Mutex;

#[derive(Default)]
pub(super) struct Gauges {
    /// Each value is the bits of an `f64`.
    values: Mutex<HashMap<Key, Arc<AtomicU64>>>,
    descriptions: Mutex<HashMap<String, SharedString>>,
}

fn read(value: &AtomicU64) -> f64 {
    f64::from_bits(value.load(Ordering::Acquire))
}

impl Gauges {
    pub(super) fn describe(&self, name: &str, description: SharedString) {
        self.descriptions.lock().insert(sanitize_metric_name(name), description);
    }

    pub(super) fn register(&self, key: &Key) -> Gauge {
        Gauge::from_arc(Arc::clone(self.values.lock().entry(key.to_retained()).or_default()) as _)
    }

    /// Frees the gauges that are NaN and have no handle left.
    pub(super) fn forget_retired(&self) {
        self.values.lock().retain(|_, value| Arc::get_mut(value).is_none_or(|value| !read(value).is_nan()));
    }

    pub(super) fn render(&self) -> String {
        // Copied first, so that a listener never waits for the formatting.
        let values: Vec<_> = self.values.lock().iter().map(|(key, value)| (key.clone(), read(value))).collect();
        let mut families = BTreeMap::<_, Vec<_>>::new();
        for (key, value) in values {
            let labels = LabelSet::from_key_and_global(&key, &Default::default());
            families.entry(sanitize_metric_name(key.name())).or_default().push((labels, value));
        }
        let mut text = String::new();
        for (name, series) in families {
            if let Some(description) = self.descriptions.lock().get(&name) {
                write_help_line(&mut text, &name, None, None, description);
            }
            write_type_line(&mut text, &name, None, None, "gauge");
            for (labels, value) in series {
                write_metric_line::<&str, f64>(&mut text, &name, None, &labels, None, value, None);
            }
        }
        text
    }
}
