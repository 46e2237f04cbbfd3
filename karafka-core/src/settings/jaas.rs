//! Turns a `sasl.jaas.config` into properties. No error quotes any part of it.

const MALFORMED: &str = r#"is not of the form MODULE required name="value" ...;"#;

/// Each option of a login module, and the property for it. Those with `oauth.` are Strimzi's.
const OPTIONS: [(&str, &str); 28] = [
    ("username", "sasl.username"),
    ("password", "sasl.password"),
    ("clientId", "sasl.oauthbearer.client.id"),
    ("clientSecret", "sasl.oauthbearer.client.secret"),
    ("scope", "sasl.oauthbearer.scope"),
    ("tenantId", "sasl.azure.tenant.id"),
    ("ssl.truststore.location", "https.ca.location"),
    ("oauth.client.id", "sasl.oauthbearer.client.id"),
    ("oauth.client.secret", "sasl.oauthbearer.client.secret"),
    ("oauth.scope", "sasl.oauthbearer.scope"),
    ("oauth.audience", "sasl.oauthbearer.audience"),
    ("oauth.token.endpoint.uri", "sasl.oauthbearer.token.endpoint.url"),
    ("oauth.ssl.truststore.location", "https.ca.location"),
    ("ssl.truststore.password", "https.ca.password"),
    ("oauth.ssl.truststore.password", "https.ca.password"),
    ("azure.credential.client-id", "sasl.oauthbearer.client.id"),
    ("azure.credential.client-secret", "sasl.oauthbearer.client.secret"),
    ("azure.profile.tenant-id", "sasl.azure.tenant.id"),
    ("awsProfileName", "sasl.aws.profile"),
    ("awsRoleArn", "sasl.aws.role.arn"),
    ("awsRoleSessionName", "sasl.aws.role.session.name"),
    ("awsRoleExternalId", "sasl.aws.role.external.id"),
    ("awsRoleAccessKeyId", "sasl.aws.access.key.id"),
    ("awsRoleSecretAccessKey", "sasl.aws.secret.access.key"),
    ("awsRoleSessionToken", "sasl.aws.session.token"),
    ("awsStsRegion", "sasl.aws.sts.region"),
    ("keyTab", "sasl.kerberos.keytab"),
    ("principal", "sasl.kerberos.principal"),
];

/// How the options begin that choose an identity in a way that no login here has. Without them it would be another.
const OTHER_IDENTITIES: [&str; 7] = [
    "azure.credential.client-certificate",
    "azure.credential.username",
    "certificate",
    "oauth.access.token",
    "oauth.client.assertion",
    "oauth.password.grant",
    "oauth.refresh.token",
];

/// The properties that it stands for. Options that only tune Java's own code are left out.
pub(crate) fn properties(config: &str) -> Result<Vec<(&'static str, String)>, &'static str> {
    let (module, rest) = word(config);
    let module = module.rsplit('.').next().and_then(|name| name.strip_suffix("LoginModule"));
    let module = module.filter(|name| ["Plain", "Scram", "OAuthBearer", "IAM", "Krb5"].contains(name)).ok_or(
        "must begin with PlainLoginModule, ScramLoginModule, OAuthBearerLoginModule, IAMLoginModule or Krb5LoginModule, with no quotes around it",
    )?;
    let options = options(rest).ok_or(MALFORMED)?;
    let option = |name: &str| options.iter().rfind(|(known, _)| *known == name).map(|(_, value)| value.clone());
    let mut properties = Vec::from_iter(OPTIONS.iter().filter_map(|(name, property)| Some((*property, option(name)?))));
    let is_other =
        |name: &str| OTHER_IDENTITIES.iter().any(|other| name.starts_with(other)) && !name.ends_with(".is.jwt");
    match module {
        _ if options.iter().any(|(name, _)| is_other(name)) => {
            return Err(
                "logs in with a certificate, an assertion, a user's password or a given token; supply tokens with oauth()",
            );
        }
        "Krb5" if option("ticketCache").is_some() => {
            return Err("has a ticketCache; name that in the variable KRB5CCNAME instead");
        }
        "Krb5" if option("keyTab").is_none() && option("useKeyTab").is_some_and(|it| it == "true") => {
            return Err("needs a keyTab beside useKeyTab");
        }
        "IAM" => properties.push(("sasl.oauthbearer.method", "aws_msk_iam".into())),
        "Krb5" => {
            properties.extend(option("serviceName").map(|name| ("sasl.kerberos.service.name", name)));
            properties.push(("sasl.mechanism", "GSSAPI".into()));
        }
        "OAuthBearer" => {
            let prefixes = ["extension_", "oauth.sasl.extension."];
            let extension = |(name, value): &(&str, String)| {
                Some(format!("{}={}", prefixes.iter().find_map(|it| name.strip_prefix(it))?, value.replace(',', r"\,")))
            };
            let all = Vec::from_iter(options.iter().filter_map(extension)).join(",");
            properties.extend(Some(("sasl.oauthbearer.extensions", all)).filter(|(_, all)| !all.is_empty()));
        }
        _ if option("tokenauth").is_some_and(|it| it.eq_ignore_ascii_case("true")) => {
            return Err("librdkafka has no delegation tokens");
        }
        _ => _ = option("username").and(option("password")).ok_or("must give both a username and a password")?,
    }
    Ok(properties)
}

fn options(text: &str) -> Option<Vec<(&str, String)>> {
    let ((flag, mut rest), mut options) = (word(text), Vec::new());
    ["required", "requisite", "sufficient", "optional"].contains(&&*flag.to_ascii_lowercase()).then_some(())?;
    while !matches!(rest.trim(), "" | ";") {
        let (name, after) = word(rest);
        let (value, after) = after.trim_start().strip_prefix('=').and_then(value)?;
        options.push((name, value));
        rest = after;
    }
    Some(options)
}

/// The first word, and what follows it.
fn word(text: &str) -> (&str, &str) {
    let text = text.trim_start();
    text.split_at(text.find(|c: char| c.is_whitespace() || matches!(c, '=' | ';')).unwrap_or(text.len()))
}

/// The first value, in either kind of quotes or none, and what follows it.
fn value(text: &str) -> Option<(String, &str)> {
    let mut rest = text.trim_start().chars();
    let Some(quote @ ('"' | '\'')) = rest.next() else {
        // A word processor's quotes would become a part of the password.
        let (word, rest) = word(text);
        return (!word.is_empty() && !word.contains(['"', '\'', '“', '”', '„', '‘', '’'])).then(|| (word.into(), rest));
    };
    let mut value = String::new();
    loop {
        value.push(match rest.next()? {
            c if c == quote => return Some((value, rest.as_str())),
            '\\' => escaped(&mut rest)?,
            c => c,
        });
    }
}

/// Reads what follows a backslash, as Java's `StreamTokenizer` does.
fn escaped(rest: &mut std::str::Chars<'_>) -> Option<char> {
    Some(match rest.next()? {
        'a' => '\x07',
        'b' => '\x08',
        'f' => '\x0c',
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        'v' => '\x0b',
        first @ '0'..='7' => {
            let mut code = first.to_digit(8)?;
            for _ in 0..if first <= '3' { 2 } else { 1 } {
                let Some(digit) = rest.clone().next().and_then(|c| c.to_digit(8)) else { break };
                code = code * 8 + digit;
                rest.next();
            }
            char::from_u32(code)?
        }
        other => other,
    })
}
