//! A PostgreSQL server of one test's own, on loopback.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use karafka_tests::eventually;
use tempfile::TempDir;
use tokio_postgres::{Client, NoTls};

use crate::output_of;

/// The server runs until the shell's input closes, so it ends even if this process is killed.
const WATCHDOG: &str = r#""$@" & read -r _; kill -QUIT $!; wait"#;
const SETTINGS: [&str; 3] = ["--listen_addresses=127.0.0.1", "--unix_socket_directories=", "--fsync=off"];

pub(crate) struct Postgres {
    pub(crate) url: String,
    watchdog: Child,
    folder: TempDir,
}

impl Postgres {
    pub(crate) fn start() -> Self {
        let (programs, folder) = (programs(), TempDir::new().unwrap());
        let password = format!("{:x}", fastrand::u128(..));
        let password_file = folder.path().join("password");
        fs::write(&password_file, &password).unwrap();

        // The server refuses to run as root.
        let id = |option| output_of(Command::new("id").args([option, "nobody"])).trim().parse::<u32>().unwrap();
        let nobody = (folder.path().metadata().unwrap().uid() == 0).then(|| (id("-u"), id("-g")));
        let command = |program: &Path| {
            let mut command = Command::new(program);
            if let Some((user, group)) = nobody {
                command.uid(user).gid(group);
            }
            command.current_dir(folder.path()).env("PGDATA", "data");
            command
        };
        for path in [folder.path(), &password_file] {
            chown(path, nobody.map(|ids| ids.0), nobody.map(|ids| ids.1)).unwrap();
        }
        let access = ["--username=test", "--pwfile=password", "--auth=scram-sha-256"];
        output_of(command(&programs.join("initdb")).args(access).args(["--no-sync", "--no-locale", "--encoding=UTF8"]));

        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let mut server = command(Path::new("sh"));
        server.args(["-c", WATCHDOG, "watchdog"]).arg(programs.join("postgres")).args(SETTINGS);
        server.arg(format!("--port={port}")).stderr(File::create(folder.path().join("log")).unwrap());
        let watchdog = server.stdin(Stdio::piped()).spawn().unwrap();
        Self { url: format!("postgres://test:{password}@127.0.0.1:{port}/postgres"), watchdog, folder }
    }

    pub(crate) async fn connect(&self) -> Client {
        let connect = async || tokio_postgres::connect(&self.url, NoTls).await.ok();
        let (client, connection) = eventually("PostgreSQL's start", connect).await;
        tokio::spawn(connection);
        client
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        let _ = self.watchdog.wait(); // which first closes its input
        if std::thread::panicking() {
            eprintln!("PostgreSQL's log:\n{}", fs::read_to_string(self.folder.path().join("log")).unwrap_or_default());
        }
    }
}

fn programs() -> PathBuf {
    let debians = || {
        let versions = fs::read_dir("/usr/lib/postgresql").ok()?.flatten();
        versions.map(|version| version.path().join("bin")).filter(|folder| folder.join("initdb").exists()).max()
    };
    let named = std::env::var_os("POSTGRES_BIN").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    named.or_else(debians).expect("install PostgreSQL's server, or set POSTGRES_BIN to the folder of its initdb")
}
