//! What the Java client's properties mean here.

use crate::kafka::properties::JAVA_NAMES;

/// Properties that change nothing that this client does. A `*` stands for any beginning or end.
const IGNORED: [&str; 30] = [
    "*.deserializer",
    "*.serializer",
    "*.subject.name.strategy",
    "auto.include.jmx.reporter",
    "auto.register.schemas",
    "basic.auth.*",
    "bearer.auth.*",
    "default.api.timeout.ms",
    "exclude.internal.topics",
    "max.block.ms",
    "metadata.max.idle.ms",
    "metric.reporters",
    "metrics.*",
    "partitioner.adaptive.partitioning.enable",
    "partitioner.availability.timeout.ms",
    "sasl.login.refresh.*",
    "sasl.login.retry.*",
    "schema.registry.*",
    "socket.connection.setup.timeout.max.ms",
    "specific.*",
    "ssl.enabled.protocols",
    "ssl.keymanager.algorithm",
    "ssl.keystore.type",
    "ssl.protocol",
    "ssl.provider",
    "ssl.secure.random.implementation",
    "ssl.trustmanager.algorithm",
    "ssl.truststore.password",
    "ssl.truststore.type",
    "use.latest.version",
];

pub(super) const NO_IAM: &str = "AWS IAM is not built in; use SCRAM or mutual TLS, or set sasl.mechanism=OAUTHBEARER \
    alone and supply signed tokens with oauth()";
pub(super) const NO_KERBEROS: &str = "Kerberos is not built in; use SCRAM, PLAIN, OAUTHBEARER or mutual TLS";
pub(super) const NO_LOGIN: &str =
    "Java's OAuth login cannot run here; remove this line, and supply tokens with oauth()";
const NO_CLASS: &str = "names a Java class, which cannot run here; remove this line";

/// Keys in their dotted spelling, each with its value.
pub(super) type Keys = Vec<(String, String)>;

/// The keys that a line of a `.properties` file sets: none, if it is ignored. `lookup` finds the file's other
/// properties.
pub(super) fn translate<'a>(
    name: &str,
    value: &str,
    lookup: &impl Fn(&str) -> Option<&'a str>,
) -> Result<Keys, String> {
    let key = |key: &str, value: &str| Ok(vec![(key.to_owned(), value.to_owned())]);
    let kafka = |name: &str, value: &str| key(&format!("kafka.{name}"), value);
    let name =
        JAVA_NAMES.iter().find(|(java, _)| *java == name && name != "max.request.size").map_or(name, |(_, ours)| ours);
    match name {
        _ if IGNORED.iter().any(|pattern| fits(pattern, name)) => Ok(Vec::new()),
        "group.id" => key("consumer_group", value),
        "auto.commit.interval.ms" => key("commit_interval", &format!("{value} ms")),
        "max.poll.records" => key("routes.*.max_messages", value),
        "auto.offset.reset" => match &*value.to_ascii_lowercase() {
            "earliest" | "smallest" | "beginning" => key("routes.*.initial_offset", "earliest"),
            "latest" | "largest" | "end" => key("routes.*.initial_offset", "latest"),
            _ => Err("must be earliest or latest; a route's out_of_range can stop the app instead".into()),
        },
        // Only for the producer, since librdkafka applies `message.max.bytes` to a consumer's fetches too.
        "max.request.size" => key("producer_kafka.message.max.bytes", value),
        "buffer.memory" => key("producer_kafka.queue.buffering.max.kbytes", &format!("{value} B")),
        "socket.send.buffer.bytes" | "socket.receive.buffer.bytes" if value == "-1" => kafka(name, "0"),
        "client.dns.lookup" if value == "default" => Ok(Vec::new()),
        "partition.assignment.strategy" => kafka(name, &assignors(value)?),
        "partitioner.class" if value.ends_with(".DefaultPartitioner") => Ok(Vec::new()),
        "ssl.endpoint.identification.algorithm" if value.is_empty() => kafka(name, "none"),
        "ssl.ca.pem" | "ssl.certificate.pem" | "ssl.key.pem" => kafka(name, &pem(value)),
        "ssl.truststore.location" => match &*store_type(value, lookup("ssl.truststore.type")) {
            "pem" | "crt" | "cer" => kafka("ssl.ca.location", value),
            _ => Err("librdkafka cannot read a JKS or PKCS12 trust store; set ssl.ca.location to the authority's PEM \
                file in its place, which `keytool -list -rfc -keystore FILE > ca.pem` writes"
                .into()),
        },
        "ssl.keystore.location" => match &*store_type(value, lookup("ssl.keystore.type")) {
            "pem" => Ok(["certificate", "key"].map(|part| (format!("kafka.ssl.{part}.location"), value.into())).into()),
            "jks" => Err("librdkafka cannot read a JKS key store; convert it with `keytool -importkeystore \
                -srckeystore FILE -destkeystore client.p12 -deststoretype PKCS12`, and set ssl.keystore.type=PKCS12"
                .into()),
            _ => kafka(name, value),
        },
        "sasl.mechanism" | "sasl.mechanisms" if value == "AWS_MSK_IAM" => Err(NO_IAM.into()),
        "sasl.mechanism" | "sasl.mechanisms" if value == "GSSAPI" => Err(NO_KERBEROS.into()),
        "config.providers" => {
            Err("Java's config providers cannot run here; remove this line, and write ${NAME} or give KARAFKA_KAFKA_* variables".into())
        }
        _ if name.ends_with(".class") || name.ends_with(".classes") => match value {
            "" => Ok(Vec::new()),
            _ if value.contains(".msk.") => Err(NO_IAM.into()),
            _ if name.starts_with("sasl.") => Err(NO_LOGIN.into()),
            _ => Err(NO_CLASS.into()),
        },
        _ => kafka(name, value),
    }
}

fn fits(pattern: &str, name: &str) -> bool {
    pattern.split_once('*').map_or(pattern == name, |(head, tail)| name.starts_with(head) && name.ends_with(tail))
}

/// The type that is stated, or else the file's extension.
pub(super) fn store_type(path: &str, stated: Option<&str>) -> String {
    stated.or_else(|| path.rsplit('.').next()).unwrap_or_default().to_ascii_lowercase()
}

fn assignors(list: &str) -> Result<String, String> {
    let ours = |name| match str::trim(name).trim_start_matches("org.apache.kafka.clients.consumer.") {
        "RangeAssignor" => Ok("range"),
        "RoundRobinAssignor" => Ok("roundrobin"),
        "CooperativeStickyAssignor" => Ok("cooperative-sticky"),
        name @ ("range" | "roundrobin" | "cooperative-sticky") => Ok(name),
        _ => Err("librdkafka has only the assignors range, roundrobin and cooperative-sticky"),
    };
    let mut names = list.split(',').map(ours).collect::<Result<Vec<_>, _>>()?;
    // Java rebalances eagerly if any listed assignor is eager, and librdkafka rejects a mixed list.
    if names.iter().any(|name| *name != "cooperative-sticky") {
        names.retain(|name| *name != "cooperative-sticky");
    }
    Ok(names.join(","))
}

/// Restores a PEM text's line ends, which OpenSSL needs and continuation lines lose.
fn pem(text: &str) -> String {
    if text.contains('\n') {
        return text.to_owned();
    }
    let mut lines = Vec::new();
    for part in text.split("-----") {
        if part.starts_with("BEGIN ") || part.starts_with("END ") {
            lines.push(format!("-----{part}-----\n"));
        } else {
            let digits: Vec<_> = part.chars().filter(|c| !c.is_whitespace()).collect();
            lines.extend(digits.chunks(64).map(|line| line.iter().chain(&['\n']).collect::<String>()));
        }
    }
    lines.concat()
}
