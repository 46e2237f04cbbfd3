//! Headless Chromium, driven through its DevTools protocol on a pair of pipes.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use karafka_tests::TIMEOUT;
use serde_json::{Value, json};
use tempfile::TempDir;

/// With these it contacts nothing but the page.
const FLAGS: [&str; 11] = [
    "--headless",
    "--remote-debugging-pipe",
    "--window-size=1280,900",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
];

/// Its calls block, so a test that serves the page needs a runtime with threads.
pub(crate) struct Browser {
    process: Child,
    messages: Receiver<Value>,
    session: Option<Value>,
    calls: u64,
    /// Uncaught exceptions, and breaches of the content security policy.
    faults: Vec<Value>,
    profile: TempDir,
}

impl Browser {
    pub(crate) fn open(url: &str) -> Self {
        let profile = TempDir::new().unwrap();
        let mut command = Command::new("sh");
        // Chromium reads descriptor 3 and writes 4. As root, it doesn't start with its sandbox.
        let script = r#"[ "$(id -u)" = 0 ] && set -- --no-sandbox "$@"
            exec "${CHROMIUM:-chromium}" "$@" 3<&0 4>&1 </dev/null >&2"#;
        command.args(["-c", script, "sh"]).args(FLAGS).arg(format!("--user-data-dir={}", profile.path().display()));
        let log = std::fs::File::create(profile.path().join("log")).unwrap();
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log).spawn().unwrap();
        let (output, (sender, messages)) = (BufReader::new(process.stdout.take().unwrap()), channel());
        std::thread::spawn(move || {
            output
                .split(0)
                .map_while(Result::ok)
                .try_for_each(|bytes| sender.send(serde_json::from_slice(&bytes).ok()?).ok())
        });

        let mut browser = Self { process, messages, session: None, calls: 0, faults: Vec::new(), profile };
        let target = browser.call("Target.createTarget", json!({ "url": "about:blank" }))["targetId"].take();
        let mut attached = browser.call("Target.attachToTarget", json!({ "targetId": target, "flatten": true }));
        browser.session = Some(attached["sessionId"].take());
        browser.call("Runtime.enable", json!({}));
        browser.call("Log.enable", json!({}));
        browser.visit(url);
        browser
    }

    /// Loads the page, and waits until it has shown a status.
    pub(crate) fn visit(&mut self, url: &str) {
        self.call("Page.navigate", json!({ "url": url }));
        self.wait(&format!("location.href === {} && document.querySelector('#summary dt')", json!(url)));
    }

    pub(crate) fn call(&mut self, method: &str, params: Value) -> Value {
        self.calls += 1;
        let mut call = json!({ "id": self.calls, "method": method, "params": params });
        self.session.iter().for_each(|session| call["sessionId"] = session.clone());
        let sent = self.process.stdin.as_ref().unwrap().write_all(format!("{call}\0").as_bytes());
        while let (Ok(()), Ok(mut message)) = (&sent, self.messages.recv_timeout(TIMEOUT)) {
            if message["id"] == self.calls {
                assert!(message["error"].is_null(), "{call}: {message}");
                return message["result"].take();
            }
            if message["method"] == "Runtime.exceptionThrown" || message["params"]["entry"]["source"] == "security" {
                self.faults.push(message);
            }
        }
        let log = std::fs::read_to_string(self.profile.path().join("log")).unwrap_or_default();
        panic!("Chromium did not answer {method}:\n{log}");
    }

    pub(crate) fn evaluate(&mut self, expression: &str) -> Value {
        let mut answer = self.call("Runtime.evaluate", json!({ "expression": expression, "returnByValue": true }));
        assert!(answer["exceptionDetails"].is_null(), "{expression}: {answer}");
        answer["result"]["value"].take()
    }

    pub(crate) fn wait(&mut self, condition: &str) {
        let deadline = Instant::now() + TIMEOUT;
        while self.evaluate(&format!("Boolean({condition})")) != true {
            assert!(self.faults.is_empty(), "{:?}", self.faults);
            assert!(Instant::now() < deadline, "waited in vain for {condition} in:\n{}", self.text("body"));
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// What a reader sees in each element that matches.
    pub(crate) fn texts(&mut self, selector: &str) -> Vec<String> {
        serde_json::from_value(self.evaluate(&texts(selector))).unwrap()
    }

    pub(crate) fn text(&mut self, selector: &str) -> String {
        self.texts(selector).join("\n")
    }

    pub(crate) fn wait_for_text(&mut self, selector: &str, text: &str) {
        self.wait(&format!("{}.join().includes({})", texts(selector), json!(text)));
    }

    pub(crate) fn click(&mut self, selector: &str) {
        self.evaluate(&format!("document.querySelector({}).click()", json!(selector)));
    }

    pub(crate) fn enter(&mut self, selector: &str, value: &str) {
        let (field, value) = (format!("document.querySelector({})", json!(selector)), json!(value));
        self.evaluate(&format!(
            "{field}.value = {value}; ['input', 'change'].map(name => {field}.dispatchEvent(new Event(name, {{ bubbles: true }})))"
        ));
    }

    /// Waits until exactly these texts are in the elements that match.
    pub(crate) fn wait_for_texts(&mut self, selector: &str, wanted: &[impl serde::Serialize]) {
        self.wait(&format!("JSON.stringify({}) === JSON.stringify({})", texts(selector), json!(wanted)));
    }

    /// Waits for an element, and clicks it.
    pub(crate) fn press(&mut self, selector: &str) {
        self.wait(&format!("document.querySelector({})?.checkVisibility()", json!(selector)));
        self.click(selector);
    }

    pub(crate) fn unlock(&mut self, token: &str) {
        self.enter("#reader-token", token);
        self.click("#show");
        self.wait("!document.querySelector('#locked').checkVisibility()");
    }

    /// Confirms the dialog's command, and waits for an answer with these words.
    pub(crate) fn confirm(&mut self, says: &str) {
        self.click("#confirm");
        self.wait_for_text("#outcome", says);
    }

    pub(crate) fn focused(&mut self) -> Value {
        self.evaluate("document.activeElement.id")
    }

    pub(crate) fn resize(&mut self, width: u32, height: u32) {
        let screen = json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 500 });
        self.call("Emulation.setDeviceMetricsOverride", screen);
    }

    /// Requires that the page met no fault.
    pub(crate) fn close(mut self) {
        self.evaluate("0");
        assert!(self.faults.is_empty(), "{:?}", self.faults);
    }
}

fn texts(selector: &str) -> String {
    let found = format!("[...document.querySelectorAll({})]", json!(selector));
    format!("{found}.filter(element => element.checkVisibility()).map(element => element.innerText)")
}

/// Chromium ends, with its helper processes, when its pipe closes.
impl Drop for Browser {
    fn drop(&mut self) {
        drop(self.process.stdin.take());
        while self.messages.recv_timeout(Duration::from_secs(10)).is_ok() {}
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
