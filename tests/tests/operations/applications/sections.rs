//! The app's own settings, variables in files, and the keys that extensions add.

use std::collections::BTreeMap;
use std::time::Duration;

use karafka_core::prelude::*;
use karafka_core::settings::Settings;
use karafka_pro::prelude::*;
use karafka_testing::Harness;
use karafka_tests::Log;
use serde::Deserialize;

use super::{SECOND, TOPIC};
use crate::cli::run;
use crate::settings::{Folder, assert_refuses, shop};

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Mode {
    Live,
    Trial,
}

#[derive(Debug, PartialEq, Deserialize)]
struct Plan {
    name: String,
    cents: u32,
}

#[derive(Debug, PartialEq, Deserialize)]
struct Billing {
    url: String,
    url_timeout: Duration,
    password: String,
    mode: Mode,
    retries: Option<u8>,
    ports: Vec<u16>,
    limits: BTreeMap<String, f64>,
    #[serde(default)]
    plans: Vec<Plan>,
}

const FILE: &str = r#"
[billing]
url = "http://localhost:3000"
url_timeout = "2s"
password = 1234
mode = "live"
ports = [1, 2]
limits = { "api.example.com" = 1.5 }

[[billing.plans]]
name = "small"
cents = "${NO_SUCH_NAME:-500}"
"#;

#[test]
fn a_section_is_read_from_toml_with_the_environment_over_it_and_build_leaves_it_alone() {
    let variables =
        [("KARAFKA_BILLING_URL_TIMEOUT", "5s"), ("KARAFKA_BILLING_PORTS", "3, 4"), ("KARAFKA_BILLING_MODE", "trial")];
    let settings = Folder::new().toml(FILE).env_from(variables).set("billing.retries", 3);
    let app = shop().settings(settings.clone());
    assert!(app.clone().build().unwrap_err().to_string().contains("read it with Settings::section"));
    let expected = Billing {
        url: "http://localhost:3000".into(),
        url_timeout: 5 * SECOND,
        password: "1234".into(),
        mode: Mode::Trial,
        retries: Some(3),
        ports: vec![3, 4],
        limits: [("api.example.com".into(), 1.5)].into(),
        plans: vec![Plan { name: "small".into(), cents: 500 }],
    };
    assert_eq!(settings.section::<Billing>("billing").unwrap(), expected);
    assert!(app.build().is_ok());
    assert_eq!(settings.section::<Option<Plan>>("absent").unwrap(), None);
}

#[test]
fn what_is_wrong_with_a_section_is_named_with_its_place() {
    for (settings, says) in [
        (
            Folder::new().toml(&FILE.replace("mode =", "mdoe =")),
            "karafka.toml:6: billing.mdoe: is not a setting; did you mean billing.mode?",
        ),
        (Folder::new().toml(&FILE.replace("url =", "#")), "billing: needs a value for url"),
        (Folder::new().toml(FILE).set("billing.retries", 300), "set billing.retries: is not u8"),
        (Folder::new().toml(FILE).set("billing.url_timeout", 3), "3 has no unit"),
        (
            Folder::new().toml(FILE).env_from([("KARAFKA_BILLING_MODE", "off")]),
            "KARAFKA_BILLING_MODE: is not one of live, trial",
        ),
        (Folder::new().toml(&FILE.replace("name =", "nmae =")), "billing.plans.nmae: is not a setting"),
        (Folder::new().toml(&FILE.replace("500", "pass=word")), "cents: is not a whole number"),
        (
            Folder::new().toml(&FILE.replace("1234", "'${NO_SUCH_SECRET}'")),
            ":5: billing.password: needs the environment variable NO_SUCH_SECRET",
        ),
        (Settings::new().toml_file("/no/such/file"), "cannot be read"),
    ] {
        let error = settings.section::<Billing>("billing").unwrap_err().to_string();
        assert!(error.contains(says), "{error}");
    }
    assert!(Settings::new().section::<Plan>("kafka").unwrap_err().to_string().contains("choose another name"));
}

#[tokio::test]
async fn variables_in_files_are_expanded_or_refused_by_name() {
    let (folder, path) = (Folder::new(), std::env::var("PATH").unwrap());
    let text = "own = { a = 'x${PATH}y', b = '${NO_SUCH_NAME:-default}', c = 'pa$$word$${PATH}', d = '$PATH ${' }";
    let own: BTreeMap<String, String> = folder.toml(text).section("own").unwrap();
    assert_eq!(Vec::from_iter(own.into_values()), [&format!("x{path}y"), "default", "pa$$word${PATH}", "$PATH ${"]);

    let properties = folder.properties("client.id=${NO_SUCH_NAME:-till}\nbasic.auth.user.info=${NO_SUCH_NAME}");
    run(&shop().settings(properties), "info").await.ended(0, "").printed("kafka.client.id till");
    let unset = "NO_SUCH_NAME, which is not set";
    assert_refuses(
        shop().settings(folder.toml("kafka.sasl.password = '${NO_SUCH_NAME}'")),
        &[("sasl.password", unset)],
    );
    assert_refuses(
        shop().settings(folder.properties("sasl.password=${env:NO_SUCH_NAME}")),
        &[("sasl.password", unset)],
    );
    assert_refuses(
        shop().settings(folder.properties("sasl.password=${vault:/a:b}")),
        &[("sasl.password", "not the name of")],
    );
}

fn route(calls: &Log<()>) -> Route {
    Route::each_with(TOPIC, calls.clone(), async |calls: Log<()>, _, _| {
        calls.push(());
        tokio::time::sleep(10 * SECOND).await;
        Ok(())
    })
}

#[tokio::test]
async fn an_extensions_settings_take_effect() {
    let calls = Log::default();
    let keys = || route(&calls).parallel_keys(ParallelKeys::unordered());
    for (route, key, value, expected) in [
        (keys(), "routes.orders.parallel_keys.concurrency", "3", 3),
        (keys().throttle(1, SECOND * 60), "routes.*.throttle.count", "5", 5),
        (keys().throttle_route(1, SECOND).throttle_route(9, SECOND), "routes.orders.throttle_route_2.per", "1h", 6),
        (keys().delay(SECOND), "routes.orders.delay", "1m", 0),
    ] {
        let (before, app) = (calls.len(), App::builder("shop").route(route).settings(Settings::new().set(key, value)));
        let harness = Harness::builder(app).start().await.unwrap();
        harness.send_all(vec![Record::to(TOPIC); 20]).await;
        harness.advance(SECOND * 11 / 2).await;
        assert_eq!(calls.len() - before, expected, "{key}");
    }
}

#[tokio::test]
async fn info_shows_them_and_mistakes_are_explained() {
    let route =
        route(&Log::default()).parallel_keys(ParallelKeys::by_key()).throttle(9, SECOND).defer(Defer::to("later"));
    let app =
        App::builder("shop").brokers("localhost:9092").route(route.dead_letter_queue(DeadLetterQueue::new("dlq")));
    let changed = app.clone().settings(Settings::new().env_from([("KARAFKA_ROUTES_ORDERS_DEFER_AFTER", "5m")]));
    let info =
        run(&changed, "info").await.printed("routes.orders.defer.after 5m").printed("routes.orders.throttle.per 1s");
    info.printed("routes.orders.parallel_keys.concurrency 100");
    for (key, setting, says) in [
        (
            "parallel_keys.concurrency",
            "concurrency",
            "from 1 to 65535 (see set routes.orders.parallel_keys.concurrency)",
        ),
        ("throttle.count", "throttle", "at least 1 (see set"),
        ("throttle", "throttle", "throttle.count and throttle.per"),
        ("delay", "delay", "the route has no delay"),
        ("max_retries", "max_retries", "did you mean routes.orders.dead_letter_queue.max_retries?"),
    ] {
        assert_refuses(
            app.clone().settings(Settings::new().set(format!("routes.orders.{key}"), 0)),
            &[(setting, says)],
        );
    }
}

#[tokio::test]
async fn our_options_take_nothing_from_a_programs_own_of_the_same_names() {
    #[derive(clap::Parser)]
    struct Arguments {
        #[arg(long, default_value_t = 30)]
        timeout: u64,
        #[arg(long)]
        config: String,
        #[command(subcommand)]
        command: karafka_core::cli::Command,
    }

    let Arguments { timeout, config, command } = clap::Parser::parse_from(["shop", "--config", "own.yaml", "info"]);
    assert_eq!((timeout, &*config), (30, "own.yaml"));
    let cli = karafka_core::cli::Cli::new(shop()).command(command).ignore_env();
    assert_eq!(cli.output(std::io::sink(), std::io::stderr()).run().await, std::process::ExitCode::SUCCESS);
}
