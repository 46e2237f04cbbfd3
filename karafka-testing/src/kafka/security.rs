//! The TLS certificate and the SCRAM users of a cluster.

use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::process::Process;
use super::{Kafka, KafkaTool, java};
use crate::error::{BrokerError, Result};

/// This password guards a key that is made for one test and is valid for loopback only.
pub(super) const KEYSTORE_PASSWORD: &str = "karafka-testing";
pub(super) const SCRAM_MECHANISMS: [&str; 2] = ["SCRAM-SHA-256", "SCRAM-SHA-512"];

const KEYTOOL_TIMEOUT: Duration = Duration::from_secs(60);

/// A self-signed certificate, which is therefore its own authority.
pub(super) struct Certificate {
    pub(super) keystore: PathBuf,
    pub(super) pem: PathBuf,
}

impl Certificate {
    pub(super) fn create(folder: &Path) -> Result<Self> {
        let certificate = Self { keystore: folder.join("broker.p12"), pem: folder.join("ca.pem") };
        let mut generate = certificate.keytool("-genkeypair");
        generate
            .args(["-keyalg", "EC", "-dname", "CN=localhost"])
            .args(["-startdate", "-1d", "-validity", "365"])
            .args(["-ext", "san=dns:localhost,ip:127.0.0.1", "-ext", "bc:c"]);
        let mut export = certificate.keytool("-exportcert");
        export.args(["-rfc", "-file"]).arg(&certificate.pem);
        for mut command in [generate, export] {
            let label = java::label("keytool", "check that Java is 17 or later");
            Process::run(&mut command, label, KEYTOOL_TIMEOUT)?;
        }
        Ok(certificate)
    }

    fn keytool(&self, verb: &str) -> std::process::Command {
        let mut command = java::program("keytool");
        command
            .args([verb, "-alias", "broker", "-storetype", "PKCS12"])
            .args(["-storepass", KEYSTORE_PASSWORD, "-keystore"])
            .arg(&self.keystore);
        command
    }
}

#[derive(Clone)]
pub(super) struct ScramUser {
    pub(super) name: String,
    pub(super) password: String,
}

impl ScramUser {
    /// Whether Kafka's storage tool can take the user: its syntax has no escapes.
    pub(super) fn is_expressible(&self) -> bool {
        [&self.name, &self.password].iter().all(|text| {
            let plain = |c: char| (c.is_ascii_graphic() || c == ' ') && !matches!(c, ',' | '"');
            !text.is_empty() && text.chars().all(plain)
        })
    }

    /// The storage tool's arguments that add the user for both mechanisms.
    pub(super) fn format_arguments(&self) -> impl Iterator<Item = String> {
        let Self { name, password } = self;
        SCRAM_MECHANISMS.iter().flat_map(move |mechanism| {
            ["--add-scram".to_owned(), format!(r#"{mechanism}=[name="{name}",password="{password}"]"#)]
        })
    }
}

impl Kafka {
    /// For a cluster whose storage is not formatted with its users.
    pub(super) fn add_user(&self, ScramUser { name, password }: &ScramUser) -> Result<()> {
        // The tool's command line can't carry every password, and a file can.
        let file = self.folder().unwrap_or_default().join("user.properties");
        SCRAM_MECHANISMS.iter().try_for_each(|mechanism| {
            std::fs::write(&file, format!("{mechanism}=password={}", super::settings::escape(password)))
                .map_err(BrokerError::io("write a user's password"))?;
            let arguments =
                ["--alter", "--entity-type", "users", "--entity-name", name, "--add-config-file"].map(OsStr::new);
            self.tool(KafkaTool::Configs, arguments.into_iter().chain([file.as_os_str()])).map(drop)
        })
    }
}

impl fmt::Debug for ScramUser {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ScramUser").field("name", &self.name).finish_non_exhaustive()
    }
}
