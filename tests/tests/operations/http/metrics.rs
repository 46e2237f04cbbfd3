//! `/metrics`, and the recorder behind it.

use std::io::Write;
use std::process::{Command, Stdio};

use karafka_core::http::{Http, install_metrics};
use karafka_core::prelude::*;
use karafka_tests::{Fixture, eventually};
use metrics_exporter_prometheus::PrometheusBuilder;

use super::support::{HOUR, Service, free_port, orders, shop};

/// A process has one recorder for ever, so each of these tests runs itself in a new process. This
/// is true there. In the first process it is false, once the second has passed.
fn is_alone(test: &str) -> bool {
    const MARK: &str = "TEST_RUNS_ALONE";
    if std::env::var_os(MARK).is_some() {
        return true;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    let output = command.args(["--include-ignored", "--exact", &format!("http::metrics::{test}")]).env(MARK, "1");
    let output = output.output().unwrap();
    let (said, complained) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    assert!(output.status.success() && said.contains(" 1 passed;"), "{said}{complained}");
    false
}

async fn scrape_until(service: &Service, what: &str, wanted: impl Fn(&str) -> bool) -> String {
    eventually(what, async || Some(service.get("/metrics").await.text).filter(|text| wanted(text))).await
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Java and promtool; run tests/run"]
async fn promtool_finds_nothing_wrong_and_a_revoked_partitions_series_go() {
    if !is_alone("promtool_finds_nothing_wrong_and_a_revoked_partitions_series_go") {
        return;
    }
    install_metrics();
    install_metrics();
    let fixture = Fixture::new(2);
    let letters = fixture.another_topic("dlq", 1);
    fixture.fill_all(5);
    let app = || {
        let route = Route::each(&fixture.topic, |message: Message, _| async move {
            match message.offset().get() {
                1 => Err(Failure::permanent("poison")),
                3 => Err("the database is away".into()),
                _ => Ok(()),
            }
        });
        fixture.app().route(route.backoff(Backoff::fixed(HOUR)).dead_letter_queue(DeadLetterQueue::new(&letters)))
    };
    let service = Service::start(app()).await;
    for partition in 0..2 {
        service.lists("a retry", |at| at["partition"] == partition && at["blocker"]["offset"] == 3).await;
    }
    let has = |text: &str, partition: i32| text.contains(&format!("partition=\"{partition}\""));
    let text = scrape_until(&service, "both partitions' series", |text| has(text, 0) && has(text, 1)).await;
    assert!(text.contains("karafka_job_duration_seconds_bucket{") && text.contains("le=\"0.001\""), "{text}");
    assert!(service.get("/metrics").await.headers["content-type"].to_str().unwrap().contains("version=0.0.4"));
    assert_promtool_accepts(&text);

    // A bare client, because a second app would report the partition to the same recorder.
    let other = karafka_core::Client::builder(&fixture.group).brokers(fixture.kafka.brokers()).topic(&fixture.topic);
    let other = other.build().unwrap();
    let kept = eventually("a revocation", async || {
        other.ping();
        let status = service.get("/status").await.json();
        let [kept] = &status["partitions"].as_array()?[..] else { return None };
        kept["partition"].as_i64()
    });
    let kept = kept.await as i32;
    let text = scrape_until(&service, "only one partition's series", |text| has(text, kept) && !has(text, 1 - kept));
    let text = text.await;
    assert!(!text.contains("NaN"), "{text}");
    assert_promtool_accepts(&text);
    service.stop().await;
}

fn assert_promtool_accepts(text: &str) {
    let mut promtool = Command::new("promtool");
    promtool.args(["check", "metrics"]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut promtool = promtool.spawn().expect("promtool is on PATH");
    promtool.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
    let output = promtool.wait_with_output().unwrap();
    let findings = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && findings.trim().is_empty(), "{findings}\n{text}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_recorder_that_is_missing_or_late_is_named_as_the_cause() {
    if !is_alone("a_recorder_that_is_missing_or_late_is_named_as_the_cause") {
        return;
    }
    let (_broker, app) = shop(1);
    let mut service = Service::start(app.route(orders())).await;
    let missing = service.get("/metrics").await;
    assert!(missing.status == 503 && missing.text.contains("install_metrics() before the app starts"), "{missing:?}");

    install_metrics();
    service.server = Http::new().address(free_port()).serve(service.running.handle()).await.unwrap();
    let late = service.get("/metrics").await;
    assert!(late.status == 503 && late.text.contains("after the app started"), "{late:?}");
    service.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_recorder_of_the_users_own_is_read_through_their_function() {
    if !is_alone("a_recorder_of_the_users_own_is_read_through_their_function") {
        return;
    }
    let own = PrometheusBuilder::new().add_global_label("region", "north").install_recorder().unwrap();
    install_metrics();
    metrics::gauge!("retired").set(f64::NAN);
    let (_broker, app) = shop(1);
    let mut service = Service::with(Http::new().render_metrics(move || own.render()), app.route(orders())).await;
    let text = service.get("/metrics").await.text;
    assert!(text.contains("karafka_messages_handled_total{region=\"north\"") && !text.contains("retired"), "{text}");

    service.server = Http::new().address(free_port()).serve(service.running.handle()).await.unwrap();
    let unread = service.get("/metrics").await;
    assert!(unread.status == 503 && unread.text.contains("another recorder"), "{unread:?}");
    service.stop().await;
}
