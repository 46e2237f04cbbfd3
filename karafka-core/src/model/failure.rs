//! What a handler returns when it can't finish.

use std::error::Error;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::model::ids::Position;

/// Any error that can cross threads.
pub type BoxError = Box<dyn Error + Send + Sync>;

/// What should follow a [`Failure`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FailureKind {
    /// Try again after the route's backoff.
    Retryable,
    /// Trying again won't help. The message goes to the dead letter queue at once, if there is one.
    Permanent,
    /// Something that every message needs is down. It begins an outage, and spends no attempt.
    Unavailable,
    /// Stop the app. The message is not marked.
    Fatal,
    /// Try again after this long, without spending an attempt.
    RetryAfter(Duration),
    /// Try again at this time, without spending an attempt.
    RetryAt(SystemTime),
    /// The work was interrupted, usually for a stop. It comes again without spending an attempt.
    Interrupted,
}

impl FailureKind {
    /// How long after `now` the handler wants the message again, if it has said so.
    pub(crate) fn chosen_wait(self, now: SystemTime) -> Option<Duration> {
        match self {
            Self::RetryAfter(wait) => Some(wait),
            Self::RetryAt(time) => Some(time.duration_since(now).unwrap_or_default()),
            _ => None,
        }
    }
}

/// A handler's error, with what should follow it.
///
/// `?` turns any error into a retryable failure. The constructors make the other kinds. Because it converts from any
/// error, it can't implement [`std::error::Error`] itself: [`into_boxed`](Self::into_boxed) makes one.
///
/// ```
/// use karafka_core::prelude::*;
///
/// fn quantity(message: &Message) -> Result<u32, Failure> {
///     message.text()?.parse::<u32>().permanent()
/// }
/// ```
///
/// Without a dead letter queue or a skip rule, retries never end. [`retry_after`](Self::retry_after),
/// [`retry_at`](Self::retry_at) and [`interrupted`](Self::interrupted) are not reported as errors.
///
/// # Other error types
/// `?` accepts strings, and any error that is `Send` and `Sync`, including boxed errors and `anyhow::Error`. To return
/// a failure from a function with another error type:
///
/// | The function's error type | Write |
/// |---|---|
/// | `anyhow::Error` or `Box<dyn Error>` | `message.text()?` |
/// | `Box<dyn Error + Send + Sync>`, as in tower's layers | `message.text().map_err(Failure::into_boxed)?` |
///
/// The kind and the culprit survive each of these. The conversion to `anyhow::Error` needs the default Cargo feature
/// `anyhow`. Import anyhow's trait with `use anyhow::Context as _`, or it hides the handler's `Context`.
#[derive(Clone, derive_more::Debug)]
#[debug("{:?}: {self}", self.kind())]
#[must_use = "return it from the handler, as `Err(failure)`"]
pub struct Failure(Arc<Inner>);

#[derive(Clone)]
struct Inner {
    kind: FailureKind,
    error: Arc<dyn Error + Send + Sync>,
    culprit: Option<Position>,
}

impl Failure {
    /// A failure that is tried again after a backoff. The same as `?` makes.
    pub fn retryable(error: impl Into<Failure>) -> Self {
        error.into().with_kind(FailureKind::Retryable)
    }

    /// A failure that no retry can fix.
    pub fn permanent(error: impl Into<Failure>) -> Self {
        error.into().with_kind(FailureKind::Permanent)
    }

    /// Says that something is down which all of the route's messages need, so this one is not to blame. The route has
    /// an outage at once, and no message is given up on for this failure, however long that lasts.
    ///
    /// For something that only some messages need, such as one customer's endpoint, use a plain failure or
    /// [`retry_after`](Self::retry_after): an outage slows the whole route.
    pub fn unavailable(error: impl Into<Failure>) -> Self {
        error.into().with_kind(FailureKind::Unavailable)
    }

    /// A failure that stops the app.
    pub fn fatal(error: impl Into<Failure>) -> Self {
        error.into().with_kind(FailureKind::Fatal)
    }

    /// Asks for the unmarked messages again after `wait`. It spends no attempt.
    pub fn retry_after(wait: Duration) -> Self {
        Self::from(format!("the handler asked to be tried again in {wait:?}")).with_kind(FailureKind::RetryAfter(wait))
    }

    /// Like [`retry_after`](Self::retry_after), until a time on the wall clock.
    ///
    /// Compute the time from [`Context::now`](crate::Context::now), which is virtual in tests.
    pub fn retry_at(time: SystemTime) -> Self {
        Self::from("the handler asked to be tried again later").with_kind(FailureKind::RetryAt(time))
    }

    /// Says that the work was interrupted. It spends no attempt.
    ///
    /// The message is retried after the route's backoff. During a stop or a revocation, the partition's next owner gets
    /// the message instead.
    pub fn interrupted() -> Self {
        Self::from("the handler was interrupted").with_kind(FailureKind::Interrupted)
    }

    /// Names the message in the batch that caused it, so that the batch needn't be split to find it. The messages
    /// before it count as done only if they were marked.
    pub fn at(mut self, message: impl Into<Position>) -> Self {
        Arc::make_mut(&mut self.0).culprit = Some(message.into());
        self
    }

    /// What should follow.
    pub fn kind(&self) -> FailureKind {
        self.0.kind
    }

    /// Whether something went wrong, as opposed to the work being postponed.
    pub(crate) fn is_error(&self) -> bool {
        !self.is_postponement() && self.kind() != FailureKind::Interrupted
    }

    /// Whether the handler has chosen when the message comes again.
    pub(crate) fn is_postponement(&self) -> bool {
        matches!(self.kind(), FailureKind::RetryAfter(_) | FailureKind::RetryAt(_))
    }

    /// The message that was named with [`at`](Self::at).
    pub fn culprit(&self) -> Option<Position> {
        self.0.culprit
    }

    /// The first error of type `E` among the one inside and its causes.
    pub fn find<E: Error + 'static>(&self) -> Option<&E> {
        chain(self.error()).find_map(|cause| match cause.downcast_ref::<Boxed>() {
            Some(Boxed(inner)) => inner.find(),
            None => cause.downcast_ref(),
        })
    }

    /// The error inside.
    pub fn error(&self) -> &(dyn Error + Send + Sync + 'static) {
        &*self.0.error
    }

    /// Boxes it for code that wants a standard error. Converting back restores the kind and the
    /// culprit, also when other errors wrap it as their source.
    pub fn into_boxed(self) -> BoxError {
        Box::new(Boxed(self))
    }

    fn with_kind(mut self, kind: FailureKind) -> Self {
        Arc::make_mut(&mut self.0).kind = kind;
        self
    }

    /// Runs user code, and turns a panic in it into a retryable failure.
    ///
    /// # Errors
    /// The panic's message.
    pub fn catch<T>(code: impl FnOnce() -> T) -> Result<T, Self> {
        catch_unwind(AssertUnwindSafe(code)).map_err(|payload| {
            let text = payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str));
            Self::from(format!("panicked: {}", text.unwrap_or("no message")))
        })
    }
}

fn chain<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    // The limit guards against an error that is its own source.
    std::iter::successors(Some(error), |error| (*error).source()).take(32)
}

impl<E: Into<BoxError>> From<E> for Failure {
    fn from(error: E) -> Self {
        let error = match error.into().downcast::<Boxed>() {
            Ok(boxed) => return boxed.0,
            Err(error) => error,
        };
        let wrapped = chain(&*error).find_map(|cause| cause.downcast_ref::<Boxed>());
        let (kind, culprit) =
            wrapped.map_or((FailureKind::Retryable, None), |Boxed(inner)| (inner.kind(), inner.culprit()));
        Self(Arc::new(Inner { kind, culprit, error: error.into() }))
    }
}

/// So that `?` works on a failure in a `main` that returns a boxed error.
impl From<Failure> for Box<dyn Error> {
    fn from(failure: Failure) -> Self {
        failure.into_boxed()
    }
}

/// So that `?` works on a failure in a function that returns `anyhow::Result`. Converting back
/// restores the kind and the culprit.
///
/// ```
/// use karafka_core::prelude::*;
///
/// fn quantity(message: &Message) -> anyhow::Result<u32> {
///     Ok(message.text()?.parse().permanent()?)
/// }
///
/// async fn handle(message: Message, _: Context) -> Result<(), Failure> {
///     println!("{}", quantity(&message)?); // still permanent
///     Ok(())
/// }
/// ```
#[cfg(feature = "anyhow")]
impl From<Failure> for anyhow::Error {
    fn from(failure: Failure) -> Self {
        // Boxing an `anyhow::Error` hides the type of its outermost error, but not of its sources.
        let label = match failure.kind() {
            FailureKind::Retryable => "retryable failure",
            FailureKind::Permanent => "permanent failure",
            FailureKind::Fatal => "fatal failure",
            FailureKind::Unavailable => "unavailable",
            FailureKind::RetryAfter(_) | FailureKind::RetryAt(_) | FailureKind::Interrupted => "put off",
        };
        Self::new(Boxed(failure)).context(label)
    }
}

/// Prints the error and its causes.
impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        for cause in chain(self.error()).map(ToString::to_string) {
            if text.is_empty() {
                text = cause;
            } else if !text.contains(&cause) {
                text = format!("{text}: {cause}");
            }
        }
        f.write_str(&text)
    }
}

/// `Debug` prints the causes too, because `main` returning an error shows that.
#[derive(derive_more::Debug, derive_more::Display)]
#[debug("{_0}")]
#[display("{}", _0.error())]
struct Boxed(Failure);

impl Error for Boxed {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.0.error().source()
    }
}

/// Sets the kind of a `Result`'s error.
pub trait ResultExt<T>: sealed::Sealed {
    /// Makes the error a [permanent](Failure::permanent) failure.
    ///
    /// # Errors
    /// If `self` is an error.
    fn permanent(self) -> Result<T, Failure>;

    /// Makes the error say that something is [unavailable](Failure::unavailable).
    ///
    /// # Errors
    /// If `self` is an error.
    fn unavailable(self) -> Result<T, Failure>;

    /// Makes the error a [fatal](Failure::fatal) failure.
    ///
    /// # Errors
    /// If `self` is an error.
    fn fatal(self) -> Result<T, Failure>;

    /// Names the [culprit](Failure::at) of the error.
    ///
    /// # Errors
    /// If `self` is an error.
    fn at(self, message: impl Into<Position>) -> Result<T, Failure>;
}

impl<T, E: Into<Failure>> ResultExt<T> for Result<T, E> {
    fn permanent(self) -> Result<T, Failure> {
        self.map_err(Failure::permanent)
    }

    fn unavailable(self) -> Result<T, Failure> {
        self.map_err(Failure::unavailable)
    }

    fn fatal(self) -> Result<T, Failure> {
        self.map_err(Failure::fatal)
    }

    fn at(self, message: impl Into<Position>) -> Result<T, Failure> {
        self.map_err(|error| error.into().at(message))
    }
}

mod sealed {
    pub trait Sealed {}
    impl<T, E> Sealed for Result<T, E> {}
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Offset;

    #[derive(Debug, thiserror::Error)]
    #[error("layer failed")]
    struct Layer(#[source] BoxError);

    #[test]
    fn any_error_is_retryable_and_shows_its_causes() {
        let failure = Failure::from(anyhow::anyhow!("refused").context("cannot insert"));
        assert_eq!(failure.kind(), FailureKind::Retryable);
        assert_eq!(failure.to_string(), "cannot insert: refused");
    }

    #[test]
    fn the_kind_and_the_culprit_survive_boxing_and_wrapping() {
        let position = Position::new(1, Offset::new(5));
        let boxed = || Failure::permanent("bad").at(position).into_boxed();
        for failure in [Failure::from(boxed()), Failure::from(Layer(boxed()))] {
            assert_eq!((failure.kind(), failure.culprit()), (FailureKind::Permanent, Some(position)));
            assert!(failure.to_string().ends_with("bad"));
        }
    }

    #[cfg(feature = "anyhow")]
    #[test]
    fn the_kind_and_the_culprit_survive_anyhow() {
        let position = Position::new(1, Offset::new(5));
        let through = || anyhow::Error::from(Failure::permanent("bad").at(position));
        for failure in [Failure::from(through()), Failure::from(through().context("cannot charge"))] {
            assert_eq!((failure.kind(), failure.culprit()), (FailureKind::Permanent, Some(position)));
            assert!(failure.to_string().ends_with("permanent failure: bad"), "{failure}");
        }
        let wait = Duration::from_secs(3);
        assert_eq!(
            Failure::from(anyhow::Error::from(Failure::retry_after(wait))).kind(),
            FailureKind::RetryAfter(wait)
        );
    }

    #[test]
    fn a_cause_is_found_by_its_type_through_boxing_and_wrapping() {
        let failure = || Failure::fatal(std::io::Error::from(std::io::ErrorKind::StorageFull));
        for failure in [failure(), Failure::from(Layer(failure().into_boxed()))] {
            assert_eq!(failure.find::<std::io::Error>().unwrap().kind(), std::io::ErrorKind::StorageFull);
            assert!(failure.find::<fmt::Error>().is_none());
        }
    }
}
