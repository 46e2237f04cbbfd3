//! The names of librdkafka's properties, which it has no API to list in full.

/// Names that Java's client has for a property of librdkafka's, with the same values.
pub(crate) const JAVA_NAMES: [(&str, &str); 7] = [
    ("fetch.max.wait.ms", "fetch.wait.max.ms"),
    ("max.request.size", "message.max.bytes"),
    ("receive.buffer.bytes", "socket.receive.buffer.bytes"),
    ("send.buffer.bytes", "socket.send.buffer.bytes"),
    ("ssl.keystore.certificate.chain", "ssl.certificate.pem"),
    ("ssl.keystore.key", "ssl.key.pem"),
    ("ssl.truststore.certificates", "ssl.ca.pem"),
];

/// Each alias, and the property that it stands for.
const ALIASES: [(&str, &str); 11] = [
    ("acks", "request.required.acks"),
    ("bootstrap.servers", "metadata.broker.list"),
    ("compression.type", "compression.codec"),
    ("delivery.timeout.ms", "message.timeout.ms"),
    ("linger.ms", "queue.buffering.max.ms"),
    ("max.in.flight", "max.in.flight.requests.per.connection"),
    ("max.partition.fetch.bytes", "fetch.message.max.bytes"),
    ("retries", "message.send.max.retries"),
    ("sasl.mechanism", "sasl.mechanisms"),
    ("sasl.oauthbearer.client.credentials.client.id", "sasl.oauthbearer.client.id"),
    ("sasl.oauthbearer.client.credentials.client.secret", "sasl.oauthbearer.client.secret"),
];

/// The properties that the framework reads itself, and librdkafka never sees.
pub(super) const OWN_NAMES: [&str; 32] = [
    "https.ca.location",
    "https.ca.password",
    "https.ca.pem",
    "sasl.aws.access.key.id",
    "sasl.aws.profile",
    "sasl.aws.region",
    "sasl.aws.role.arn",
    "sasl.aws.role.external.id",
    "sasl.aws.role.session.name",
    "sasl.aws.secret.access.key",
    "sasl.aws.session.token",
    "sasl.aws.sts.endpoint",
    "sasl.aws.sts.region",
    "sasl.azure.tenant.id",
    "sasl.google.credentials.location",
    "sasl.google.principal",
    "sasl.oauthbearer.audience",
    "sasl.oauthbearer.client.id",
    "sasl.oauthbearer.client.secret",
    "sasl.oauthbearer.client.secret.location",
    "sasl.oauthbearer.extensions",
    "sasl.oauthbearer.header.urlencode",
    "sasl.oauthbearer.method",
    "sasl.oauthbearer.scope",
    "sasl.oauthbearer.token.endpoint.url",
    "sasl.password.location",
    "sasl.username.location",
    "ssl.key.password.location",
    "ssl.keystore.password.location",
    "ssl.truststore.location",
    "ssl.truststore.password",
    "ssl.truststore.password.location",
];

/// Used only for suggestions and for hiding values: librdkafka itself decides which names it takes.
const NAMES: &str = "
    acks allow.auto.create.topics api.version.fallback.ms api.version.request api.version.request.timeout.ms
    auto.commit.enable auto.commit.interval.ms auto.offset.reset batch.num.messages batch.size bootstrap.servers
    broker.address.family broker.address.ttl broker.version.fallback builtin.features check.crcs client.dns.lookup
    client.id client.rack compression.codec compression.level compression.type connections.max.idle.ms
    consume.callback.max.messages coordinator.query.interval.ms debug delivery.report.only.error delivery.timeout.ms
    enable.auto.commit enable.auto.offset.store enable.gapless.guarantee enable.idempotence enable.metrics.push
    enable.partition.eof enable.random.seed enable.sasl.oauthbearer.unsecure.jwt enable.ssl.certificate.verification
    fetch.error.backoff.ms fetch.max.bytes fetch.message.max.bytes fetch.min.bytes fetch.queue.backoff.ms
    fetch.wait.max.ms group.id group.instance.id group.protocol group.protocol.type group.remote.assignor
    heartbeat.interval.ms internal.termination.signal isolation.level linger.ms log.connection.close log.queue
    log.thread.name log_level max.in.flight max.in.flight.requests.per.connection max.partition.fetch.bytes
    max.poll.interval.ms max.poll.records message.copy.max.bytes message.max.bytes message.send.max.retries
    message.timeout.ms metadata.broker.list metadata.max.age.ms metadata.recovery.rebootstrap.trigger.ms
    metadata.recovery.strategy offset.store.method offset.store.path offset.store.sync.interval.ms
    partition.assignment.strategy partitioner plugin.library.paths produce.offset.report
    queue.buffering.backpressure.threshold queue.buffering.max.kbytes queue.buffering.max.messages
    queue.buffering.max.ms queued.max.messages.kbytes queued.min.messages queuing.strategy receive.message.max.bytes
    reconnect.backoff.jitter.ms reconnect.backoff.max.ms reconnect.backoff.ms request.required.acks
    request.timeout.ms retries retry.backoff.max.ms retry.backoff.ms sasl.kerberos.keytab sasl.kerberos.kinit.cmd
    sasl.kerberos.min.time.before.relogin sasl.kerberos.principal sasl.kerberos.service.name sasl.mechanism
    sasl.mechanisms sasl.oauthbearer.assertion.algorithm sasl.oauthbearer.assertion.claim.aud
    sasl.oauthbearer.assertion.claim.exp.seconds sasl.oauthbearer.assertion.claim.iss
    sasl.oauthbearer.assertion.claim.jti.include sasl.oauthbearer.assertion.claim.nbf.seconds
    sasl.oauthbearer.assertion.claim.sub sasl.oauthbearer.assertion.file
    sasl.oauthbearer.assertion.jwt.template.file sasl.oauthbearer.assertion.private.key.file
    sasl.oauthbearer.assertion.private.key.passphrase sasl.oauthbearer.assertion.private.key.pem
    sasl.oauthbearer.client.credentials.client.id sasl.oauthbearer.client.credentials.client.secret
    sasl.oauthbearer.config sasl.oauthbearer.grant.type sasl.oauthbearer.metadata.authentication.type
    sasl.oauthbearer.sub.claim.name sasl.password sasl.username security.protocol session.timeout.ms
    share.acknowledgement.mode socket.blocking.max.ms socket.connection.setup.timeout.ms socket.keepalive.enable
    socket.max.fails socket.nagle.disable socket.receive.buffer.bytes socket.send.buffer.bytes socket.timeout.ms
    ssl.ca.certificate.stores ssl.ca.location ssl.ca.pem ssl.certificate.location ssl.certificate.pem
    ssl.cipher.suites ssl.crl.location ssl.curves.list ssl.endpoint.identification.algorithm ssl.engine.id
    ssl.engine.location ssl.key.location ssl.key.password ssl.key.pem ssl.keystore.location ssl.keystore.password
    ssl.providers ssl.sigalgs.list statistics.interval.ms sticky.partitioning.linger.ms topic.blacklist
    topic.metadata.propagation.max.ms topic.metadata.refresh.fast.cnt topic.metadata.refresh.fast.interval.ms
    topic.metadata.refresh.interval.ms topic.metadata.refresh.sparse transaction.timeout.ms transactional.id
";

pub(crate) fn known_names() -> impl Iterator<Item = &'static str> {
    NAMES.split_ascii_whitespace().chain(OWN_NAMES)
}

/// Resolves a property's aliases, and the `topic.` prefix that a topic property may have.
pub(super) fn canonical(name: &str) -> &str {
    let name = name.strip_prefix("topic.").filter(|plain| known_names().any(|known| known == *plain)).unwrap_or(name);
    ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, real)| real)
}

pub(crate) fn same_property(one: &str, other: &str) -> bool {
    canonical(one) == canonical(other)
}

pub(crate) fn names_brokers(name: &str) -> bool {
    canonical(name) == "metadata.broker.list"
}

/// Whether a value must be hidden. An unknown name may be a misspelt secret's, and a user name is often half of an API
/// key, so both count.
pub(crate) fn is_secret(name: &str) -> bool {
    let words = [
        "password",
        "secret",
        "passphrase",
        "username",
        ".pem",
        "oauthbearer.config",
        "private.key",
        "access.key",
        "session.token",
        "external.id",
    ];
    words.iter().any(|word| name.contains(word)) || !known_names().any(|known| known == canonical(name))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kafka::ffi::Config;

    #[test]
    fn librdkafka_knows_every_name_listed() {
        let targets = ALIASES.iter().chain(&JAVA_NAMES).map(|(_, real)| *real);
        for name in
            known_names().chain(targets).filter(|name| *name != "plugin.library.paths" && !OWN_NAMES.contains(name))
        {
            let message = Config::new().set(name, "1").err().map(|error| error.to_string()).unwrap_or_default();
            assert!(!message.starts_with("No such"), "{message}");
        }
    }
}
