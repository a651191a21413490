//! Talking to the target.

use std::{
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use reqwest::{
    Method, RequestBuilder, Response, StatusCode, Url, header::CONTENT_TYPE, redirect::Policy,
};
use serde_json::Value;
use tokio::runtime::Runtime;

use super::{
    report::Tally,
    step::{Class, Step},
    target::Target,
};

const REQUEST_DEADLINE: Duration = Duration::from_secs(5);
const MAX_BODY_BYTES: usize = 16 << 20;
const LOOKUPS_METRIC: &str = "bloom_guard_lookups_total";

pub(super) struct Client {
    pub target: Target,
    http: reqwest::Client,
    tally: Mutex<Tally>,
    /// The highest integer id that was created here.
    pub newest_id: AtomicI64,
}

impl Client {
    pub(super) fn new(target: &Target) -> anyhow::Result<Self> {
        let tally = Mutex::new(Tally::new()?);
        Ok(Self {
            target: target.clone(),
            http: http_client()?,
            tally,
            newest_id: AtomicI64::new(0),
        })
    }

    pub(super) fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) async fn check_reachable(&self) -> anyhow::Result<()> {
        let answer =
            self.request(Method::HEAD, "/").send().await.map_err(reqwest::Error::without_url);
        answer.map(drop).with_context(|| format!("{} does not answer", self.target.name))
    }

    pub(super) async fn send(&self, step: Step, due: Instant) {
        match step {
            Step::Read { method, path, class } => self.read(method, &path, class, due).await,
            Step::Create(body) => match self.create(&body).await {
                Ok(path) => {
                    self.tally().created += 1;
                    self.read(Method::GET, &path, Class::Real, Instant::now()).await;
                }
                Err(_) => self.tally().failed_creates += 1,
            },
        }
    }

    async fn read(&self, method: Method, path: &str, class: Class, due: Instant) {
        let exchange = async {
            let mut response = self.request(method, path).send().await?;
            while response.chunk().await?.is_some() {}
            reqwest::Result::<StatusCode>::Ok(response.status())
        };
        let status = exchange.await.ok();
        self.tally().record(class, path, status, due.elapsed());
    }

    /// Returns the new row's path.
    pub(super) async fn create(&self, body: &str) -> anyhow::Result<String> {
        let template = self.target.template()?;
        let post = self.request(Method::POST, template.collection());
        let answer =
            text_of(post.header(CONTENT_TYPE, "application/json").body(body.to_owned())).await?;
        match serde_json::from_str::<Value>(&answer).ok().as_ref().map(|row| &row["id"]) {
            Some(Value::String(id)) => Ok(template.path(id)),
            Some(Value::Number(id)) => {
                self.newest_id.fetch_max(id.as_i64().unwrap_or_default(), Relaxed);
                Ok(template.path(&id.to_string()))
            }
            _ => bail!("its answer is not JSON with an \"id\""),
        }
    }

    pub(super) async fn delete(&self, path: &str) -> anyhow::Result<()> {
        text_of(self.request(Method::DELETE, path)).await.map(drop)
    }

    /// The sum over all of the target's guards, if it exposes one.
    pub(super) async fn lookups(&self) -> anyhow::Result<Option<u64>> {
        let Some(url) = self.target.metrics.clone() else { return Ok(None) };
        let context = || format!("the metrics of {} can't be read", self.target.name);
        let text = text_of(self.http.get(url)).await.with_context(context)?;
        let samples = text.lines().filter_map(|line| {
            let sample =
                line.strip_prefix(LOOKUPS_METRIC).filter(|rest| rest.starts_with(['{', ' ']))?;
            sample.rsplit('}').next()?.split_whitespace().next()?.parse::<f64>().ok()
        });
        Ok(samples.reduce(|a, b| a + b).map(|sum| sum as u64))
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, self.target.url(path))
    }
}

fn http_client() -> reqwest::Result<reqwest::Client> {
    reqwest::Client::builder()
        .no_proxy()
        .redirect(Policy::none())
        .timeout(REQUEST_DEADLINE)
        .user_agent("bloom-guard-replay")
        .build()
}

/// Blocks until each URL has answered with a 2xx.
pub fn wait_until_ready(urls: &[Url], at_most: Duration) -> anyhow::Result<()> {
    let runtime = Runtime::new()?;
    let http = http_client()?;
    let began = Instant::now();
    for url in urls {
        let ask = async || text_of(http.get(url.clone())).await;
        while let Err(error) = runtime.block_on(ask()) {
            if began.elapsed() > at_most {
                let host = url.host_str().unwrap_or_default();
                return Err(error.context(format!("{host} was not ready within {at_most:?}")));
            }
            thread::sleep(Duration::from_millis(200));
        }
    }
    Ok(())
}

async fn text_of(request: RequestBuilder) -> anyhow::Result<String> {
    let sent = request.send().await.and_then(Response::error_for_status);
    let mut response = sent.map_err(reqwest::Error::without_url)?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend_from_slice(&chunk);
        anyhow::ensure!(body.len() <= MAX_BODY_BYTES, "its answer is larger than 16 MiB");
    }
    Ok(String::from_utf8(body)?)
}
