//! The Prometheus recorder, and its text.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use metrics::atomics::AtomicU64;
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use metrics_exporter_prometheus::{LabelSet, Matcher, PrometheusBuilder, PrometheusRecorder, formatting};
use parking_lot::Mutex;

pub(super) type Render = Arc<dyn Fn() -> String + Send + Sync>;

/// From a handler that does next to nothing, to one that counts as hung.
const SECONDS: [f64; 18] =
    [0.0001, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0];
/// A histogram keeps every sample until the next upkeep or scrape.
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

const NOT_INSTALLED: &str = "call karafka_core::http::install_metrics() before the app starts, or pass \
                             your own recorder's render function to Http::render_metrics()";
const INSTALLED_LATE: &str =
    "install_metrics() was called after the app started, so the app doesn't report to it; call it first";
const OTHER_RECORDER: &str = "another recorder was installed before install_metrics(); pass its render function to \
                              Http::render_metrics()";
const NO_THREAD: &str = "install_metrics() could not start its thread";

static INSTALLED: OnceLock<Result<(Instant, Render), &'static str>> = OnceLock::new();

/// Makes Prometheus the process's recorder for the `metrics` crate, so that `/metrics` shows the
/// framework's metrics and your own. Histograms named `*_seconds` get buckets from 100 µs to 5
/// minutes, and others are summaries.
///
/// Call it before the app starts, which is when the app looks for a recorder. Further calls do
/// nothing. If it comes too late, or the process has another recorder, the log and `/metrics` say so.
pub fn install_metrics() {
    INSTALLED.get_or_init(|| {
        let store = Arc::new(Store::new());
        let weak = Arc::downgrade(&store);
        let upkeep = move || {
            while weak.upgrade().map(|store| store.upkeep()).is_some() {
                std::thread::sleep(UPKEEP_INTERVAL);
            }
        };
        std::thread::Builder::new().name("karafka-metrics".into()).spawn(upkeep).map_err(|_| NO_THREAD)?;
        metrics::set_global_recorder(Arc::clone(&store)).map_err(|_| OTHER_RECORDER)?;
        Ok((Instant::now(), Arc::new(move || store.render())))
    });
}

/// Our recorder, if it was installed before the app's `start`. Otherwise it would show a misleading subset of the
/// metrics.
pub(super) fn installed_before(start: Instant) -> Result<Render, &'static str> {
    let (installed, render) = INSTALLED.get().ok_or(NOT_INSTALLED)?.clone()?;
    if installed <= start { Ok(render) } else { Err(INSTALLED_LATE) }
}

/// The exporter's recorder, except that the framework's gauges, which come and go with its partitions, are kept here.
///
/// The exporter can only drop gauges after an idle timeout. That would also drop a user's gauges that are set once, and
/// permanently disconnect any handle that is still held.
struct Store {
    exporter: PrometheusRecorder,
    /// Each value is the bits of an `f64`.
    gauges: Mutex<HashMap<Key, Arc<AtomicU64>>>,
    descriptions: Mutex<HashMap<String, SharedString>>,
}

impl Store {
    fn new() -> Self {
        let builder = PrometheusBuilder::new().set_buckets_for_metric(Matcher::Suffix("_seconds".into()), &SECONDS);
        let exporter = builder.expect("there are buckets").build_recorder();
        Self { exporter, gauges: Mutex::default(), descriptions: Mutex::default() }
    }

    /// Also frees the gauges that are NaN and have no handle left.
    fn upkeep(&self) {
        self.exporter.handle().run_upkeep();
        self.gauges.lock().retain(|_, value| Arc::get_mut(value).is_none_or(|value| !read(value).is_nan()));
    }

    fn render(&self) -> String {
        let (mut text, mut families) = (self.exporter.handle().render(), BTreeMap::<_, Vec<_>>::new());
        // Copied first, so that a listener never waits for the formatting.
        let values: Vec<_> = self.gauges.lock().iter().map(|(key, value)| (key.clone(), read(value))).collect();
        for (key, value) in values {
            let labels = LabelSet::from_key_and_global(&key, &Default::default());
            families.entry(formatting::sanitize_metric_name(key.name())).or_default().push((labels, value));
        }
        for (name, series) in families {
            if let Some(description) = self.descriptions.lock().get(&name) {
                formatting::write_help_line(&mut text, &name, None, None, description);
            }
            formatting::write_type_line(&mut text, &name, None, None, "gauge");
            for (labels, value) in series {
                formatting::write_metric_line::<&str, f64>(&mut text, &name, None, &labels, None, value, None);
            }
        }
        text
    }
}

fn read(gauge: &AtomicU64) -> f64 {
    f64::from_bits(gauge.load(Ordering::Acquire))
}

fn is_ours(name: &str) -> bool {
    name.starts_with("karafka_")
}

impl Recorder for Store {
    fn describe_counter(&self, name: KeyName, unit: Option<Unit>, description: SharedString) {
        self.exporter.describe_counter(name, unit, description);
    }

    fn describe_gauge(&self, name: KeyName, unit: Option<Unit>, description: SharedString) {
        if is_ours(name.as_str()) {
            self.descriptions.lock().insert(formatting::sanitize_metric_name(name.as_str()), description);
        } else {
            self.exporter.describe_gauge(name, unit, description);
        }
    }

    fn describe_histogram(&self, name: KeyName, unit: Option<Unit>, description: SharedString) {
        self.exporter.describe_histogram(name, unit, description);
    }

    fn register_counter(&self, key: &Key, metadata: &Metadata<'_>) -> Counter {
        self.exporter.register_counter(key, metadata)
    }

    fn register_gauge(&self, key: &Key, metadata: &Metadata<'_>) -> Gauge {
        if !is_ours(key.name()) {
            return self.exporter.register_gauge(key, metadata);
        }
        Gauge::from_arc(Arc::clone(self.gauges.lock().entry(key.to_retained()).or_default()) as _)
    }

    fn register_histogram(&self, key: &Key, metadata: &Metadata<'_>) -> Histogram {
        self.exporter.register_histogram(key, metadata)
    }
}

/// Leaves out gauges that are NaN, as those of a revoked partition are, and families with nothing left.
pub(super) fn without_retired_gauges(text: &str) -> String {
    let mut kept = String::with_capacity(text.len());
    // A family's comments wait for the first of its samples that is kept.
    let (mut family, mut is_gauge, mut comments) = ("", false, String::new());
    for line in text.lines().filter(|line| !line.is_empty()) {
        if let Some(comment) = line.strip_prefix("# HELP ").or_else(|| line.strip_prefix("# TYPE ")) {
            let (name, rest) = comment.split_once(' ').unwrap_or((comment, ""));
            if name != family {
                (family, is_gauge, comments) = (name, false, String::new());
            }
            is_gauge |= line.starts_with("# TYPE ") && rest == "gauge";
            comments.extend([line, "\n"]);
        } else if !(is_gauge && line.ends_with(" NaN")) {
            kept.extend([&std::mem::take(&mut comments), line, "\n"]);
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_gauges_that_are_nan_and_their_empty_families_are_left_out() {
        let kept = [
            "# HELP lag Lag.\n# TYPE lag gauge\nlag{topic=\"a NaN\"} 4\n",
            "# TYPE size summary\nsize{quantile=\"0.5\"} NaN\n",
        ];
        let text =
            format!("{}lag{{topic=\"b\"}} NaN\n\n# HELP age Age.\n# TYPE age gauge\nage NaN\n\n{}", kept[0], kept[1]);
        assert_eq!(without_retired_gauges(&text), kept.concat());
    }

    #[test]
    fn a_retired_gauge_is_freed_once_nobody_holds_it() {
        let store = Store::new();
        let held = metrics::with_local_recorder(&store, || {
            metrics::gauge!("karafka_lag", "partition" => "gone").set(f64::NAN);
            metrics::gauge!("karafka_lag", "partition" => "still").set(1);
            metrics::gauge!("karafka_lag", "partition" => "held")
        });
        held.set(f64::NAN);
        store.upkeep();
        held.set(7);
        let text = store.render();
        assert!(text.contains("{partition=\"held\"} 7\n") && text.contains("{partition=\"still\"} 1\n"), "{text}");
        assert!(!text.contains("gone"), "{text}");
    }
}
