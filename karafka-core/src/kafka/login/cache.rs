//! One token serves all of a process's clients with the same login. An app may have dozens, and providers limit requests.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use super::Need;
use crate::kafka::oauth::{OAuthToken, PROVIDER_TIMEOUT};
use crate::kafka::properties::{Properties, names_brokers};
use crate::model::failure::Failure;
use crate::producer::Pending;

/// For this long after a failure, the clients that ask get that failure.
const RETRY_AFTER: Duration = Duration::from_secs(2);

/// A token that a broker refuses is replaced once it is this old.
const RECENT: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Known {
    /// With the time at which it came.
    token: Option<(OAuthToken, SystemTime)>,
    failure: Option<(Failure, Instant)>,
}

fn known(properties: &Properties) -> Arc<Mutex<Known>> {
    static ALL: Mutex<Vec<(Properties, Arc<Mutex<Known>>)>> = Mutex::new(Vec::new());
    let matters = |name: &str| name.starts_with("sasl.") || name.starts_with("https.") || names_brokers(name);
    let (login, mut all) = (properties.clone().without(|name| !matters(name)), ALL.lock());
    if let Some((_, known)) = all.iter().find(|(other, _)| *other == login) {
        return Arc::clone(known);
    }
    all.retain(|(_, known)| Arc::strong_count(known) > 1 || known.lock().valid().is_some());
    let known = Arc::default();
    all.push((login, Arc::clone(&known)));
    known
}

impl Known {
    fn valid(&self) -> Option<&(OAuthToken, SystemTime)> {
        self.token.as_ref().filter(|(token, _)| token.expires() > SystemTime::now() + Duration::from_secs(1))
    }
}

/// It has a runtime of its own, so it works for a client outside any, and while the user's is busy.
fn fetch(
    request: impl FnOnce() -> Result<Pending<Result<OAuthToken, Failure>>, Failure>,
) -> Result<OAuthToken, Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let answer =
        Failure::catch(|| runtime.block_on(async { Ok(tokio::time::timeout(PROVIDER_TIMEOUT, request()?).await) }));
    runtime.shutdown_background();
    answer.and_then(|answer| answer)?.map_err(|_| format!("it gave no token within {PROVIDER_TIMEOUT:?}"))?
}

/// While the provider fails, the last token serves until it expires.
pub(super) fn token(
    properties: &Properties,
    need: Need,
    request: impl FnOnce() -> Result<Pending<Result<OAuthToken, Failure>>, Failure>,
) -> Result<OAuthToken, Failure> {
    let known = known(properties);
    let mut known = known.lock();
    let is_fresh = |(token, came): &&(OAuthToken, SystemTime)| {
        let (age, life) =
            (came.elapsed().unwrap_or(Duration::MAX), token.expires().duration_since(*came).unwrap_or_default());
        age < life / 2 && (need == Need::Valid || age < RECENT)
    };
    if let Some((token, _)) = known.valid().filter(is_fresh) {
        return Ok(token.clone());
    }
    let failure = match known.failure.clone().filter(|(_, at)| at.elapsed() < RETRY_AFTER) {
        Some((failure, _)) => failure,
        None => match fetch(request) {
            Ok(token) => {
                *known = Known { token: Some((token.clone(), SystemTime::now())), failure: None };
                return Ok(token);
            }
            Err(failure) => {
                if known.valid().is_some() {
                    tracing::warn!(target: "karafka", "cannot renew the token: {failure}; the last one serves until it expires");
                }
                known.failure.insert((failure, Instant::now())).0.clone()
            }
        },
    };
    known.valid().map(|(token, _)| token.clone()).ok_or(failure)
}
