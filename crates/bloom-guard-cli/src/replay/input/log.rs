//! One line of an access log: common or combined, JSON, or from an AWS load balancer.

use std::sync::LazyLock;

use regex_lite::Regex;
use serde_json::Value;

/// Where Caddy, Traefik and the usual nginx formats put each field, the most exact first.
const TARGETS: [&str; 7] =
    ["request/uri", "RequestPath", "request_uri", "request", "uri", "url", "path"];
const QUERIES: [&str; 2] = ["args", "query_string"];
pub(super) const METHODS: [&str; 4] =
    ["request/method", "RequestMethod", "request_method", "method"];
pub(super) const STATUSES: [&str; 3] = ["status", "DownstreamStatus", "status_code"];

/// `"GET /path HTTP/1.1" 200`, whatever comes before and after.
static COMBINED: LazyLock<Regex> =
    LazyLock::new(|| regex(r#""(?<request>[A-Z][A-Z_-]* .*?)"\s+(?<status>\d{3})(?:\s|$)"#));
/// The balancer's status, the target's, and two counts of bytes come before the request.
static LOAD_BALANCER: LazyLock<Regex> = LazyLock::new(|| {
    regex(
        r#"^(?:\w+ )?\d{4}-\S+Z (?:\S+ ){6}(?<status>\S+) \S+ \d+ \d+ "(?<request>[A-Z].*?)"(?: |$)"#,
    )
});
/// A header of the W3C format, or a quoted request behind fields that only spaces divide.
static OTHER_LOG: LazyLock<Regex> =
    LazyLock::new(|| regex(r#"^#Fields:|[^,;|\t ] +"[A-Z]+ \S+ HTTP/"#));

pub(super) fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the pattern is a constant, which the tests use")
}

pub(super) struct Request {
    /// `None` if the file does not say.
    pub method: Option<String>,
    pub path: String,
    pub status: Option<u16>,
}

impl Request {
    /// Reads a path or a URL, or a request line such as `GET /path HTTP/1.1`.
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        let is_method =
            |word: &str| word.bytes().all(|b| b.is_ascii_uppercase() || b"-_".contains(&b));
        let (method, target) = match text.split_once(' ') {
            Some((method, rest)) if is_method(method) => {
                (Some(method), rest.rsplit_once(" HTTP/").map_or(rest, |(target, _)| target).trim())
            }
            _ => (None, text),
        };
        let path = match (path_of(target), method) {
            _ if target.contains(char::REPLACEMENT_CHARACTER) => return Err("is not UTF-8 text"),
            (Some(path), _) => path,
            // These have `*` or a host in place of a path.
            (None, Some("OPTIONS" | "CONNECT" | "PRI")) => target,
            (None, _) => return Err("has no path that begins with /"),
        };
        Ok(Self { method: method.map(Into::into), path: path.into(), status: None })
    }
}

/// True if the line is of a log that [`parse`] does not read, and so is no row of a table.
pub(super) fn is_unknown_format(line: &str) -> bool {
    OTHER_LOG.is_match(line) && parse(line).is_none()
}

/// `None` if the line is in no log's format.
pub(super) fn parse(line: &str) -> Option<Result<Request, &'static str>> {
    let line = line.trim();
    // Caddy's console format and `docker compose logs` put something in front of the JSON.
    let json = line.find("{\"").filter(|start| !line[..*start].contains('"'));
    if let Some(start) = json.or(line.starts_with('{').then_some(0)) {
        return Some(parse_json(&line[start..]));
    }
    let fields = LOAD_BALANCER.captures(line).or_else(|| COMBINED.captures(line))?;
    // Both nginx and Apache log odd bytes as `\xHH`, and Apache a quote as `\"`.
    let request =
        fields["request"].replace(r"\\", "%5C").replace("\\\"", "%22").replace(r"\x", "%");
    let status = fields["status"].parse().ok();
    Some(Request::parse(&request).map(|request| Request { status, ..request }))
}

fn parse_json(text: &str) -> Result<Request, &'static str> {
    let object: Value = serde_json::from_str(text).map_err(|_| "is not one JSON object")?;
    let field = |names: &[&str]| {
        names.iter().find_map(|name| match object.pointer(&format!("/{name}"))? {
            Value::String(text) if !matches!(&**text, "" | "-") => Some(text.trim().to_owned()),
            Value::Number(number) => Some(number.to_string()),
            _ => None,
        })
    };
    let target = field(&TARGETS).ok_or("has no field such as request_uri, request, uri or path")?;
    let Request { method, mut path, .. } = Request::parse(&target)?;
    if let Some(query) = field(&QUERIES).filter(|_| !path.contains('?')) {
        path = format!("{path}?{}", query.trim_start_matches('?'));
    }
    let status = field(&STATUSES).and_then(|status| status.parse().ok());
    Ok(Request { method: method.or(field(&METHODS)), path, status })
}

/// Drops a URL's host.
fn path_of(target: &str) -> Option<&str> {
    if target.starts_with('/') {
        return Some(target);
    }
    let (scheme, rest) = target.split_once("://")?;
    let path = rest.find('/').map_or("/", |start| &rest[start..]);
    matches!(scheme, "http" | "https" | "ws" | "wss").then_some(path)
}
