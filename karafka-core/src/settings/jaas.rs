//! Finds the credentials in a `sasl.jaas.config`. No error quotes any part of it.

use super::java::{NO_IAM, NO_KERBEROS, NO_LOGIN};

const MALFORMED: &str = r#"is not of the form MODULE required username="..." password="...";"#;

/// `sasl.username` and `sasl.password`, with their values.
pub(crate) fn credentials(config: &str) -> Result<[(&'static str, String); 2], &'static str> {
    let (module, rest) = word(config);
    match module.rsplit('.').next() {
        Some("PlainLoginModule" | "ScramLoginModule") => {}
        Some("IAMLoginModule") => return Err(NO_IAM),
        Some("Krb5LoginModule") => return Err(NO_KERBEROS),
        Some("OAuthBearerLoginModule") => return Err(NO_LOGIN),
        _ => return Err("must begin with PlainLoginModule or ScramLoginModule, with no quotes around it"),
    }
    let (flag, mut rest) = word(rest);
    if !["required", "requisite", "sufficient", "optional"].contains(&&*flag.to_ascii_lowercase()) {
        return Err(MALFORMED);
    }
    let (mut username, mut password) = (None, None);
    while !matches!(rest.trim(), "" | ";") {
        let (option, after) = word(rest);
        let (value, after) = after.trim_start().strip_prefix('=').and_then(value).ok_or(MALFORMED)?;
        match option {
            "username" => username = Some(value),
            "password" => password = Some(value),
            "tokenauth" if value.eq_ignore_ascii_case("true") => return Err("librdkafka has no delegation tokens"),
            _ => {}
        }
        rest = after;
    }
    let (username, password) = username.zip(password).ok_or("must give both a username and a password")?;
    Ok([("sasl.username", username), ("sasl.password", password)])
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
