//! `.properties` files in the shapes that Kafka vendors hand out.

use super::*;

const CONFLUENT_CLOUD: &str = "
# Connection
bootstrap.servers=cloud.example.com:9092
security.protocol=SASL_SSL
sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required username='KEY' password='a+b/c==';
sasl.mechanism=PLAIN
client.dns.lookup=use_all_dns_ips
session.timeout.ms=45000
acks=all
key.serializer=org.apache.kafka.common.serialization.StringSerializer
value.deserializer=io.confluent.kafka.serializers.KafkaAvroDeserializer
schema.registry.url=https://registry.example.com
basic.auth.credentials.source=USER_INFO
basic.auth.user.info=KEY:SECRET
";

#[test]
fn confluent_cloud() {
    let expected = [
        "bootstrap.servers=cloud.example.com:9092",
        "security.protocol=SASL_SSL",
        "sasl.username=KEY",
        "sasl.password=a+b/c==",
        "sasl.mechanism=PLAIN",
        "client.dns.lookup=use_all_dns_ips",
        "session.timeout.ms=45000",
        "acks=all",
    ];
    assert_eq!(shared_properties(properties(CONFLUENT_CLOUD)), expected);
}

#[test]
fn a_vendors_session_timeout_goes_only_to_classic_groups() {
    let app = shop().route(route("refunds").kafka("group.protocol", "classic")).settings(properties(CONFLUENT_CLOUD));
    let app = app.settings(env(&[("KARAFKA_ROUTES_ORDERS_KAFKA_GROUP_PROTOCOL", "consumer")]));
    let expected = [
        ("kafka.session.timeout.ms", ""),
        ("routes.orders.kafka.session.timeout.ms", ""),
        ("routes.refunds.kafka.session.timeout.ms", "45000"),
    ];
    assert_has(&app, &expected);
}

#[test]
fn event_hubs() {
    let file = r#"
        bootstrap.servers=hub.example.com:9093
        group.id=$Default
        request.timeout.ms=60000
        sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required \
            username="$ConnectionString" \
            password="Endpoint=sb://hub.example.com/;SharedAccessKeyName=Root;SharedAccessKey=k=";"#;
    let expected = [
        "bootstrap.servers=hub.example.com:9093",
        "request.timeout.ms=60000",
        "sasl.username=$ConnectionString",
        "sasl.password=Endpoint=sb://hub.example.com/;SharedAccessKeyName=Root;SharedAccessKey=k=",
    ];
    assert_eq!(shared_properties(properties(file)), expected);
    assert_has(&shop().settings(properties(file)), &[("consumer_group", "$Default")]);
}

#[test]
fn aiven() {
    let java = "ssl.protocol=TLS\nssl.truststore.type=PEM\nssl.truststore.location=ca\nssl.truststore.password=s\n\
        ssl.keystore.type=PKCS12\nssl.keystore.location=client.p12\nssl.keystore.password=s\n\
        ssl.endpoint.identification.algorithm=";
    let expected = [
        "ssl.truststore.location=ca",
        "ssl.truststore.password=s",
        "ssl.keystore.location=client.p12",
        "ssl.keystore.password=s",
        "ssl.endpoint.identification.algorithm=none",
    ];
    assert_eq!(shared_properties(properties(java))[1..], expected);
    let native = ["security.protocol=ssl", "ssl.key.location=service.key", "ssl.certificate.location=service.cert"];
    assert_eq!(shared_properties(properties(&native.join("\n")))[1..], native);
}

#[test]
fn a_certificate_on_continued_lines_gets_its_line_ends_back() {
    let (first, second) = ("A".repeat(64), "Qg==");
    let file = format!(
        "ssl.truststore.certificates=-----BEGIN CERTIFICATE----- \\\n {first}\\\n {second} \\\n -----END CERTIFICATE-----"
    );
    let expected = format!("ssl.ca.pem=-----BEGIN CERTIFICATE-----\n{first}\n{second}\n-----END CERTIFICATE-----\n");
    assert_eq!(shared_properties(properties(&file))[1..], [expected]);
}

#[test]
fn a_jaas_password_is_read_with_its_quotes_and_escapes() {
    for (written, meant) in [
        (r#"username="ann" password="a b;c=d";"#, "a b;c=d"),
        (r#"password = 'say "hi"' username = 'ann' ;"#, r#"say "hi""#),
        (r#"username="ann" password="q\\"b\\\\s\\101";"#, r#"q"b\sA"#),
        (r#"username=ann password=plain-word_1;"#, "plain-word_1"),
        (r#"serviceName="kafka" username="ann" password="p\u00e4ß€#!""#, "päß€#!"),
    ] {
        let file =
            format!("sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required {written}");
        let expected = ["sasl.username=ann".to_owned(), format!("sasl.password={meant}")];
        assert_eq!(shared_properties(properties(&file))[1..], expected);
    }
    let variable = [("KARAFKA_KAFKA_SASL_JAAS_CONFIG", r#"ScramLoginModule required username="a" password="b\\c";"#)];
    assert_eq!(shared_properties(env(&variable))[1..], ["sasl.username=a", r"sasl.password=b\c"]);
}

#[test]
fn javas_tuning_gets_its_equivalents() {
    let file = "max.poll.records=20\nauto.offset.reset=latest\nauto.commit.interval.ms=5000\nenable.auto.commit=false\n\
        max.partition.fetch.bytes=4096\nfetch.max.wait.ms=50\nsend.buffer.bytes=-1\nmax.request.size=9000000\n\
        buffer.memory=33554432\ninterceptor.classes=\npartition.assignment.strategy=\
        org.apache.kafka.clients.consumer.RangeAssignor, org.apache.kafka.clients.consumer.CooperativeStickyAssignor";
    let expected = [
        ("routes.orders.max_messages", "20"),
        ("routes.orders.initial_offset", "latest"),
        ("commit_interval", "5s"),
        ("kafka.max.partition.fetch.bytes", "4096"),
        ("kafka.fetch.wait.max.ms", "50"),
        ("kafka.socket.send.buffer.bytes", "0"),
        ("kafka.partition.assignment.strategy", "range"),
        ("producer_kafka.message.max.bytes", "9000000"),
        ("producer_kafka.queue.buffering.max.kbytes", "32768"),
    ];
    let app = shop().settings(properties(file));
    assert_has(&app, &expected);
    app.build().map(drop).unwrap();
}

#[cfg(feature = "kerberos")]
#[test]
fn each_of_javas_logins_becomes_one_of_ours() {
    let oauth = "sasl.jaas.config=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required";
    for (file, expected) in [
        (
            "sasl.mechanism=AWS_MSK_IAM
            sasl.jaas.config=software.amazon.msk.auth.iam.IAMLoginModule required awsRoleArn=\"arn:aws:iam::1:role/a\" awsDebugCreds=true;
            sasl.client.callback.handler.class=software.amazon.msk.auth.iam.IAMClientCallbackHandler".into(),
            "sasl.mechanism=OAUTHBEARER sasl.aws.role.arn=arn:aws:iam::1:role/a sasl.oauthbearer.method=aws_msk_iam",
        ),
        (
            format!("{oauth} clientId='shop' clientSecret='s' scope='kafka' extension_logicalCluster='lkc-1' extension_identityPoolId='pool-1';
            sasl.login.callback.handler.class=org.apache.kafka.common.security.oauthbearer.secured.OAuthBearerLoginCallbackHandler
            sasl.login.connect.timeout.ms=15000"),
            "sasl.oauthbearer.client.id=shop sasl.oauthbearer.client.secret=s sasl.oauthbearer.scope=kafka \
            sasl.oauthbearer.extensions=logicalCluster=lkc-1,identityPoolId=pool-1 sasl.oauthbearer.method=oidc",
        ),
        (
            format!("{oauth} oauth.client.id=\"shop\" oauth.token.endpoint.uri=\"https://localhost/token\";
            sasl.login.callback.handler.class=io.strimzi.kafka.oauth.client.JaasClientOauthLoginCallbackHandler"),
            "sasl.oauthbearer.client.id=shop sasl.oauthbearer.token.endpoint.url=https://localhost/token sasl.oauthbearer.method=oidc",
        ),
        (
            format!("{oauth};\nsasl.login.callback.handler.class=com.google.cloud.hosted.kafka.auth.GcpLoginCallbackHandler"),
            "sasl.oauthbearer.method=google",
        ),
        (
            "sasl.login.callback.handler.class=com.azure.spring.cloud.service.implementation.kafka.KafkaOAuth2AuthenticateCallbackHandler".into(),
            "sasl.oauthbearer.method=azure",
        ),
        (
            "sasl.jaas.config=com.sun.security.auth.module.Krb5LoginModule required useKeyTab=true storeKey=true \
            keyTab=\"/etc/shop.keytab\" principal=\"shop@EXAMPLE.COM\" serviceName=kafka;\nsasl.kerberos.kinit.cmd=/usr/bin/kinit".into(),
            "sasl.kerberos.keytab=/etc/shop.keytab sasl.kerberos.principal=shop@EXAMPLE.COM sasl.kerberos.service.name=kafka sasl.mechanism=GSSAPI",
        ),
    ] {
        assert_eq!(shared_properties(properties(&file))[1..].join(" "), expected);
    }
}
