//! Code that runs around a handler.

use std::sync::{Arc, OnceLock};
use std::task::Poll;

use tower_service::Service;

use super::veto::Passage;
use super::{ConsumerSlot, Context, HandlerFuture};
use crate::model::failure::{BoxError, Failure};
use crate::model::message::{Batch, Message};
use crate::producer::Pending;

/// Runs around each call of a handler: for one message or for a batch, as the handler takes them. A consumer's hooks
/// don't pass through it.
///
/// What it returns counts as the handler's result, also if it never calls [`next`](Next::run). But the job fails
/// whatever a layer does, and the handler isn't called again in it, once:
/// - a call of a consumer or a blocking handler has been cancelled;
/// - a call has failed or been cancelled on a route with manual offsets, or after a send into a transaction.
///
/// It also fails if a layer calls the handler again after such a send, or returns while a call is running.
///
/// ```
/// use karafka_core::prelude::*;
/// use karafka_core::{Call, Layer, Next};
///
/// struct RequireTenant;
///
/// impl Layer for RequireTenant {
///     async fn call(&self, call: Call, next: Next) -> Result<(), Failure> {
///         match call.messages().iter().find(|message| message.header("tenant").is_none()) {
///             Some(message) => Err(Failure::permanent("it names no tenant").at(message)),
///             None => next.run(call).await,
///         }
///     }
/// }
///
/// let app = App::builder("shop").layer(RequireTenant);
/// ```
///
/// A function or a closure with the arguments of [`call`](Self::call) is a layer too. A closure must name both types,
/// as in `async |call: Call, next: Next| next.run(call).await`.
///
/// # Where layers run
/// The app's layers are outside the route's, and among each the first that was added is the outermost. Layers run on
/// the app's runtime, also around a blocking handler. They run in a replay of dead letters and in the test harness too,
/// but not around the function that creates a consumer.
///
/// # Limits
/// A call that is still in a layer when its partition is revoked or the app stops doesn't reach the handler.
///
/// A layer can't change the messages. To pass a value to an async handler, use a tokio `task_local!`.
///
/// # tower's layers
/// A tower `Layer` fits if its service takes a [`Call`] and answers `()`. Each route has one service, so a rate or
/// concurrency limit counts that route's calls across its partitions, even if the layer is the app's. A handler's
/// failure keeps its kind through tower's boxed errors. A tower layer's own error, such as a timeout, is retryable.
pub trait Layer: Send + Sync + 'static {
    /// Handles a call. The route's timeout covers this.
    fn call(&self, call: Call, next: Next) -> impl Future<Output = Result<(), Failure>> + Send;
}

/// One call of a handler, on its way through the [layers](Layer). To tower, it is the request.
#[derive(Clone, Debug)]
pub struct Call {
    pub(super) messages: Batch,
    pub(super) ctx: Context,
    pub(super) slot: Option<ConsumerSlot>,
    pub(super) passage: Arc<Passage>,
}

impl Call {
    /// The message, or the batch. It is never empty.
    pub fn messages(&self) -> &[Message] {
        &self.messages
    }

    /// The handler's context.
    pub fn context(&self) -> &Context {
        &self.ctx
    }
}

/// The inner layers and the handler. It is a tower `Service` too, whose boxed errors keep their
/// [kind](crate::FailureKind).
#[derive(Clone, derive_more::Debug)]
#[debug("Next {{ .. }}")]
pub struct Next(Arc<dyn Fn(Call) -> Pending<Result<(), Failure>> + Send + Sync>);

impl Next {
    pub(super) fn new<Fut>(run: impl Fn(Call) -> Fut + Send + Sync + 'static) -> Self
    where
        Fut: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        Self(Arc::new(move |call| Box::pin(run(call))))
    }

    /// Passes the call on.
    ///
    /// # Errors
    /// The handler's failure, or an inner layer's.
    pub fn run(&self, call: Call) -> impl Future<Output = Result<(), Failure>> + Send + use<> {
        self.0(call)
    }
}

impl Service<Call> for Next {
    type Response = ();
    type Error = BoxError;
    type Future = Pending<Result<(), BoxError>>;

    fn poll_ready(&mut self, _: &mut std::task::Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, call: Call) -> Self::Future {
        let next = self.clone();
        Box::pin(async move { next.run(call).await.map_err(Failure::into_boxed) })
    }
}

/// Puts a layer around what is inside it.
pub(crate) type Wrap = Arc<dyn Fn(Next) -> Next + Send + Sync>;

/// What `layer` takes: a [`Layer`], a function like its `call`, or a tower `Layer`. `Form` only tells them apart.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a layer",
    note = "implement `Layer`, or pass `async |call: Call, next: Next| next.run(call).await` with both types named",
    note = "a tower `Layer` fits if its service takes a `Call`, answers `()`, and is `Send`"
)]
pub trait IntoLayer<Form>: Send + Sync + 'static {
    #[doc(hidden)]
    fn around(self: Arc<Self>, next: Next) -> Next;
}

pub(crate) fn wrap<Form>(layer: impl IntoLayer<Form>) -> Wrap {
    let layer = Arc::new(layer);
    Arc::new(move |next| Arc::clone(&layer).around(next))
}

mod form {
    #[derive(Debug)]
    pub struct Own;
    #[derive(Debug)]
    pub struct Function;
    #[derive(Debug)]
    pub struct Tower;
}

impl<L: Layer> IntoLayer<form::Own> for L {
    fn around(self: Arc<Self>, next: Next) -> Next {
        Next::new(move |call| {
            let (layer, next) = (Arc::clone(&self), next.clone());
            async move { layer.call(call, next).await }
        })
    }
}

impl<F, Fut> IntoLayer<form::Function> for F
where
    F: Fn(Call, Next) -> Fut + Send + Sync + 'static,
    Fut: HandlerFuture + Send + 'static,
{
    fn around(self: Arc<Self>, next: Next) -> Next {
        Next::new(move |call| self(call, next.clone()))
    }
}

/// Each route has one service, so a limit counts all of the route's calls. It needn't be `Clone`.
impl<L> IntoLayer<form::Tower> for L
where
    L: tower_layer::Layer<Next> + Send + Sync + 'static,
    L::Service: Service<Call, Response = (), Error: Into<Failure>, Future: Send> + Send + 'static,
{
    fn around(self: Arc<Self>, next: Next) -> Next {
        // Some services can only be made inside a runtime, so that waits for the first call.
        let (made, make) = (OnceLock::new(), move || tokio::sync::Mutex::new(self.layer(next.clone())));
        let shared = Arc::new((made, make));
        Next::new(move |call| {
            let shared = Arc::clone(&shared);
            async move {
                let (job, ready) = (&call.ctx.0, async {
                    let mut service = shared.0.get_or_init(&shared.1).lock().await;
                    let ready = std::future::poll_fn(|cx| service.poll_ready(cx).map_err(Into::<Failure>::into)).await;
                    ready.map(|()| service)
                });
                // A rebalance must not wait for all the calls that a rate limit holds.
                let mut service = tokio::select! {
                    biased;
                    service = ready => service?,
                    () = job.scope.coordinator.stopping(), if !job.closes_hole => return call.passage.end().await,
                };
                let answer = service.call(call);
                drop(service);
                answer.await.map_err(Into::into)
            }
        })
    }
}
