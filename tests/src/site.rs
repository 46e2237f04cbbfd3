//! A web server on loopback that answers as a test says, and certificates for it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use openssl::asn1::Asn1Time;
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::pkcs12::Pkcs12;
use openssl::pkey::{PKey, Private};
use openssl::rsa::Rsa;
use openssl::ssl::{SslAcceptor, SslAcceptorBuilder, SslMethod};
use openssl::x509::extension::SubjectAlternativeName;
use openssl::x509::{X509, X509Name};

use crate::Log;

/// The most that a site answers.
const MOST_REQUESTS: usize = 1000;

/// A self-signed certificate for 127.0.0.1.
#[derive(Clone, Debug)]
pub struct Identity {
    /// The certificate.
    pub certificate: X509,
    /// Its RSA key.
    pub key: PKey<Private>,
}

impl Identity {
    /// With this common name.
    pub fn new(name: &str) -> Self {
        let make = || {
            let (key, mut subject, mut it) =
                (PKey::from_rsa(Rsa::generate(2048)?)?, X509Name::builder()?, X509::builder()?);
            subject.append_entry_by_text("CN", name)?;
            let subject = subject.build();
            it.set_version(2).and(it.set_subject_name(&subject)).and(it.set_issuer_name(&subject))?;
            it.set_not_before(&*Asn1Time::from_unix(0)?).and(it.set_not_after(&*Asn1Time::days_from_now(1)?))?;
            let address = SubjectAlternativeName::new().ip("127.0.0.1").build(&it.x509v3_context(None, None))?;
            it.append_extension(address).and(it.set_pubkey(&key)).and(it.sign(&key, MessageDigest::sha256()))?;
            Ok::<_, ErrorStack>(Self { certificate: it.build(), key })
        };
        make().expect("OpenSSL makes a certificate")
    }

    /// The certificate in PEM.
    pub fn pem(&self) -> Vec<u8> {
        self.certificate.to_pem().expect("it has a PEM form")
    }

    /// The key in PEM.
    pub fn key_pem(&self) -> Vec<u8> {
        self.key.private_key_to_pem_pkcs8().expect("it has a PEM form")
    }

    /// Both, in a key store.
    pub fn pkcs12(&self, password: &str) -> Vec<u8> {
        let store = Pkcs12::builder().name("own").pkey(&self.key).cert(&self.certificate).build2(password);
        store.and_then(|store| store.to_der()).expect("it has a PKCS12 form")
    }

    /// For a server that has this identity.
    pub fn acceptor(&self) -> SslAcceptorBuilder {
        let mut tls = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls()).expect("OpenSSL makes a context");
        tls.set_certificate(&self.certificate).and(tls.set_private_key(&self.key)).expect("they belong together");
        tls
    }
}

/// It serves until the process ends.
#[derive(Debug)]
pub struct Site {
    /// Such as `https://127.0.0.1:40123`.
    pub url: String,
    /// Each request's head and body.
    pub requests: Log<String>,
}

impl Site {
    /// `answer` makes a status and a body of a request.
    pub fn start(tls: Option<SslAcceptorBuilder>, answer: impl Fn(&str) -> (u16, String) + Send + 'static) -> Self {
        let (socket, requests) = (TcpListener::bind("127.0.0.1:0").expect("a port is free"), Log::default());
        let url =
            format!("http{}://{}", if tls.is_some() { "s" } else { "" }, socket.local_addr().expect("it is bound"));
        let (seen, tls) = (requests.clone(), tls.map(SslAcceptorBuilder::build));
        let answer = move |request: String| {
            seen.push(request.clone());
            answer(&request)
        };
        std::thread::spawn(move || {
            for stream in socket.incoming().take(MOST_REQUESTS).flatten() {
                match &tls {
                    Some(tls) => tls.accept(stream).into_iter().for_each(|stream| serve(stream, &answer)),
                    None => serve(stream, &answer),
                }
            }
        });
        Self { url, requests }
    }
}

fn serve(stream: impl Read + Write, answer: &impl Fn(String) -> (u16, String)) {
    let mut stream = BufReader::new(stream);
    let head = Vec::from_iter(stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
    let length = head.iter().find_map(|line| line.to_ascii_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut request = head.join("\n") + "\n\n";
    _ = stream.by_ref().take(length.unwrap_or(0)).read_to_string(&mut request);
    let (status, body) = answer(request);
    _ = write!(
        stream.get_mut(),
        "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
}
