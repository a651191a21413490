//! The service under test. Every URL is built here, so every request goes to its origin.

use anyhow::{Context, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use reqwest::Url;

const ID: &str = "{id}";
const ESCAPED_IN_ID: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

#[derive(Clone)]
pub struct Target {
    pub name: String,
    /// Scheme, login and host.
    origin: String,
    /// The path before and after `{id}`.
    around_id: Option<(String, String)>,
    pub(super) metrics: Option<Url>,
}

impl Target {
    /// Reads `[NAME=]URL`. Errors leave out the URL, which may hold a password.
    pub fn parse(text: &str, metrics: Option<&str>) -> anyhow::Result<Self> {
        let (name, url) = match text.split_once('=') {
            Some((name, url)) if !name.contains('/') => (Some(name), url),
            _ => (None, text),
        };
        let (scheme, rest) = url.split_once("://").unwrap_or_default();
        ensure!(
            matches!(scheme, "http" | "https"),
            "a target must begin with http:// or https://, as in http://127.0.0.1:3000/products/{ID}"
        );
        let (authority, path) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        ensure!(!authority.contains(['{', '\\', '#']), "{ID} belongs in a target's path or query");
        let origin = format!("{scheme}://{authority}");
        Url::parse(&origin).context("a target's URL is malformed")?;

        let host = authority.rsplit('@').next().unwrap_or_default();
        Ok(Self {
            name: name.unwrap_or(host).into(),
            origin,
            around_id: path.split_once(ID).map(|(before, after)| (before.into(), after.into())),
            metrics: metrics.map(Url::parse).transpose().context("a --metrics URL is malformed")?,
        })
    }

    pub(super) fn url(&self, path: &str) -> String {
        format!("{}/{}", self.origin, path.strip_prefix('/').unwrap_or(path))
    }

    pub(super) fn template(&self) -> anyhow::Result<Template> {
        let (before, after) = self.around_id.clone().with_context(|| {
            format!("to send ids, the URL of {} needs {ID} in it, as in /products/{ID}", self.name)
        })?;
        Ok(Template { before, after })
    }
}

/// A path with a place for an id.
pub(super) struct Template {
    before: String,
    after: String,
}

impl Template {
    pub(super) fn path(&self, id: &str) -> String {
        format!("{}{}{}", self.before, utf8_percent_encode(id, ESCAPED_IN_ID), self.after)
    }

    /// `None` for a path of another route. Other parameters in the query make no difference.
    pub(super) fn id_in(&self, target: &str) -> Option<String> {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let id = match self.before.split_once('?') {
            Some((route, before)) if route == path => {
                let name = before.rsplit('&').next()?;
                let after = self.after.split('&').next()?;
                query.split('&').find_map(|pair| pair.strip_prefix(name)?.strip_suffix(after))?
            }
            Some(_) => return None,
            None => {
                let id =
                    path.strip_prefix(&self.before)?.strip_suffix(self.after.split('?').next()?);
                id.filter(|id| !id.is_empty() && !id.contains('/'))?
            }
        };
        Some(percent_decode_str(id).decode_utf8_lossy().into())
    }

    /// Where rows are created.
    pub(super) fn collection(&self) -> &str {
        self.before.trim_end_matches('/')
    }
}
