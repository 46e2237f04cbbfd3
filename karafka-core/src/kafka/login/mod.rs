//! Logins that fetch their own OAUTHBEARER tokens, from properties alone.

#[cfg(feature = "aws-msk-iam")]
mod aws;
#[cfg(feature = "azure")]
mod azure;
#[cfg(feature = "__login")]
mod cache;
#[cfg(feature = "google")]
mod google;
#[cfg(feature = "__login")]
mod http;
#[cfg(feature = "oidc")]
mod oidc;
#[cfg(feature = "__reqsign")]
mod reqsign;

use crate::kafka::oauth::OAuthToken;
use crate::kafka::properties::Properties;
use crate::model::failure::Failure;
use crate::producer::Pending;

const METHOD: &str = "sasl.oauthbearer.method";

/// A login whose properties are valid. Making one contacts nobody.
trait Login {
    #[cfg_attr(not(feature = "__login"), expect(dead_code, reason = "no login is built in"))]
    fn token(self: Box<Self>) -> Pending<Result<OAuthToken, Failure>>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Method {
    Oidc,
    AwsMskIam,
    Azure,
    Google,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    Valid,
    /// A broker has refused the last one.
    Recent,
}

impl Method {
    /// With a hyphen for each underscore, its name is also its Cargo feature.
    pub(crate) const ALL: [(&str, Self); 4] =
        [("oidc", Self::Oidc), ("aws_msk_iam", Self::AwsMskIam), ("azure", Self::Azure), ("google", Self::Google)];

    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().find(|(known, _)| known.eq_ignore_ascii_case(name.trim())).map(|(_, method)| *method)
    }

    pub(crate) fn of(properties: &Properties) -> Option<Self> {
        let is_complete =
            |url: &&str| url.starts_with("file:") || properties.given("sasl.oauthbearer.client.id").is_some();
        let by_url = || properties.given("sasl.oauthbearer.token.endpoint.url").filter(is_complete).map(|_| Self::Oidc);
        properties.given(METHOD).map_or_else(by_url, Self::named)
    }

    /// A provider from the user's code wins over a login that is only implied.
    pub(crate) fn beside_provider(has_provider: bool, properties: &Properties) -> Option<Self> {
        Self::of(properties).filter(|_| !has_provider || properties.given(METHOD).is_some())
    }

    #[allow(unreachable_patterns, unused_variables)]
    fn login(self, properties: &Properties) -> Result<Box<dyn Login>, String> {
        match self {
            #[cfg(feature = "oidc")]
            Self::Oidc => oidc::Oidc::new(properties).map(|login| Box::new(login) as _),
            #[cfg(feature = "aws-msk-iam")]
            Self::AwsMskIam => aws::MskIam::new(properties).map(|login| Box::new(login) as _),
            #[cfg(feature = "azure")]
            Self::Azure => azure::EntraId::new(properties).map(|login| Box::new(login) as _),
            #[cfg(feature = "google")]
            Self::Google => google::Google::new(properties).map(|login| Box::new(login) as _),
            _ => {
                let name = String::from_iter(Self::ALL.iter().filter(|it| it.1 == self).map(|it| it.0));
                Err(format!("the login {name} needs the Cargo feature `{}` of karafka-core", name.replace('_', "-")))
            }
        }
    }

    pub(crate) fn check(self, properties: &Properties) -> Result<(), String> {
        self.login(properties).and(extensions(properties)).map(drop)
    }

    /// Blocks until it has a token, which other clients of the process may have too.
    #[allow(unused_variables)]
    pub(crate) fn token(self, properties: &Properties, need: Need) -> Result<OAuthToken, Failure> {
        #[cfg(feature = "__login")]
        {
            let token = cache::token(properties, need, || Ok(self.login(properties)?.token()))?;
            Ok(extensions(properties)?.into_iter().fold(token, |token, (name, value)| token.extension(name, value)))
        }
        #[cfg(not(feature = "__login"))]
        Err(self.check(properties).err().unwrap_or_default().into())
    }
}

/// A comma in a value is written `\,`.
fn extensions(properties: &Properties) -> Result<Vec<(String, String)>, String> {
    let list = properties.given("sasl.oauthbearer.extensions").unwrap_or_default().replace(r"\,", "\0");
    let pair =
        |pair: &str| pair.split_once('=').map(|(name, value)| (name.trim().into(), value.trim().replace('\0', ",")));
    let pairs = list.split_terminator(',').map(pair).collect::<Option<_>>();
    pairs.ok_or_else(|| "sasl.oauthbearer.extensions must be NAME=VALUE, separated by commas".into())
}
