//! What the Java client's properties mean here.

use crate::kafka::properties::JAVA_NAMES;

/// Properties that change nothing that this client does. A `*` stands for any beginning or end.
const IGNORED: [&str; 34] = [
    "*.deserializer",
    "*.serializer",
    "*.subject.name.strategy",
    "auto.include.jmx.reporter",
    "auto.register.schemas",
    "basic.auth.*",
    "bearer.auth.*",
    "config.providers*",
    "default.api.timeout.ms",
    "exclude.internal.topics",
    "max.block.ms",
    "metadata.max.idle.ms",
    "metric.reporters",
    "metrics.*",
    "partitioner.adaptive.partitioning.enable",
    "partitioner.availability.timeout.ms",
    "sasl.kerberos.ticket.renew.*",
    "sasl.login.connect.timeout.ms",
    "sasl.login.read.timeout.ms",
    "sasl.login.refresh.*",
    "sasl.login.retry.*",
    "sasl.oauthbearer.*.claim.name",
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
    "ssl.truststore.type",
    "use.latest.version",
];

const NO_LOGIN: &str = "names a Java login that is not built in; remove this line, and supply tokens with oauth()";
const NO_CLASS: &str = "names a Java class, which cannot run here; remove this line";

/// Keys in their dotted spelling, each with its value.
pub(super) type Keys = Vec<(String, String)>;

/// The keys that a line of a `.properties` file sets: none, if it is ignored.
pub(super) fn translate(name: &str, value: &str) -> Result<Keys, String> {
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
        // librdkafka has no such mechanism, and MSK takes the same signature as a bearer token.
        "sasl.mechanism" | "sasl.mechanisms" if value == "AWS_MSK_IAM" => kafka(name, "OAUTHBEARER"),
        // Java's is the path of a program, and librdkafka's a whole command.
        "sasl.kerberos.kinit.cmd" if !value.contains(' ') => Ok(Vec::new()),
        _ if name.ends_with(".class") || name.ends_with(".classes") => match value {
            "" => Ok(Vec::new()),
            _ if name.starts_with("sasl.") => kafka("sasl.oauthbearer.method", login_of(value).ok_or(NO_LOGIN)?),
            _ => Err(NO_CLASS.into()),
        },
        _ => kafka(name, value),
    }
}

fn fits(pattern: &str, name: &str) -> bool {
    pattern.split_once('*').map_or(pattern == name, |(head, tail)| name.starts_with(head) && name.ends_with(tail))
}

/// The login that does what a callback handler or a retriever of tokens does.
fn login_of(class: &str) -> Option<&'static str> {
    let signs = [
        ("software.amazon.msk.", "aws_msk_iam"),
        (".azure.", "azure"),
        (".GcpLoginCallbackHandler", "google"),
        (".OAuthBearerLoginCallbackHandler", "oidc"),
        (".JaasClientOauthLoginCallbackHandler", "oidc"),
        (".ClientCredentialsJwtRetriever", "oidc"),
        (".DefaultJwtRetriever", "oidc"),
        (".FileJwtRetriever", "oidc"),
    ];
    signs.into_iter().find(|(sign, _)| class.contains(sign)).map(|(_, login)| login)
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
