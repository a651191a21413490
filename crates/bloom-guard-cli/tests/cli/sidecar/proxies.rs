//! Each documented recipe, on its real proxy, in front of an application that knows nothing of it.

use std::process::Command;

use futures_util::{StreamExt, stream};
use test_servers::{FrontProxy, PythonShop, eventually};

use super::*;

/// Ways to write a key that one framework or another reads as that key.
fn spellings(key: &str) -> Vec<String> {
    let encoded: String = key.bytes().map(|byte| format!("%{byte:02X}")).collect();
    let arabic: String = key
        .bytes()
        .map(
            |b| if b.is_ascii_digit() { format!("%D9%A{}", b - b'0') } else { format!("%{b:02x}") },
        )
        .collect();
    let rest: String = key.chars().skip(1).collect();
    let mut all = vec![
        key.to_uppercase(),
        key.to_lowercase(),
        key.replace('-', ""),
        encoded.replace('%', "%25"),
        encoded,
        arabic,
    ];
    all.push(format!("{}_{rest}", key.chars().next().unwrap()));
    let before = [
        "",
        "0",
        "00",
        "+",
        "%2B",
        "-",
        "%20",
        "%09",
        "0x",
        "urn:uuid:",
        "./",
        "43/../",
        "43%2F..%2F",
        "/",
    ];
    let after = [
        ".0", ".00", ".json", "e0", "/", "//", "/.", "%20", "%0A", "%00", ";a=b", "?a=b", "?",
        "#top", "%2F", "L",
    ];
    all.extend(before.map(|before| format!("{before}{key}")));
    all.extend(after.map(|after| format!("{key}{after}")));
    all.push(format!("%7B{key}%7D"));
    all
}

fn requests() -> Vec<String> {
    let absent_order = ORDER.replace('7', "8");
    let keys: [(&str, &[&str]); 7] = [
        ("GET /products/", &["42", "43", "0", "1000", "-7", "99999999999"]),
        ("HEAD /products/", &["42", "43"]),
        ("HEAD /users/", &["bob"]),
        ("DELETE /products/", &["43"]),
        ("GET /orders/", &[ORDER, &absent_order]),
        ("GET /users/", &["Alice", "hermit", "bob", "Jos%C3%A9", "a%20b"]),
        ("GET /orgs/1/projects/", &["site", "new", "none", "caf%C3%A9"]),
    ];
    let spelled = keys.iter().flat_map(|(route, keys)| {
        keys.iter().flat_map(|key| spellings(key)).map(move |key| format!("{route}{key}"))
    });
    spelled
        .chain(spellings("2").iter().map(|org| format!("GET /orgs/{org}/projects/a.b")))
        .collect()
}

/// Each request's status, and whether the application gave it.
async fn answers(port: u16, requests: &[String]) -> Vec<(u16, bool)> {
    // A client's own headers must not decide.
    let forged = "X-Forwarded-Uri: /products/43\r\nX-Forwarded-Method: GET\r\n";
    let answer = async |request: &String| {
        let response = send(port, request, forged).await;
        (status(&response), !response.to_lowercase().contains("cache-control: no-store"))
    };
    stream::iter(requests).map(answer).buffered(32).collect().await
}

async fn only_the_applications_404s_are_refused(name: &str) {
    let postgres = shop_database().await;
    let shadow = PythonShop::GUARDS.replace("ignore_case", "mode = 'shadow'\nignore_case");
    let (shop, marking) =
        tokio::join!(PythonShop::start(&postgres), sidecar(&postgres, &shadow, &[]));
    let sidecar = sidecar(&postgres, PythonShop::GUARDS, &[]).await;
    let proxy = FrontProxy::start(name, shop.port, sidecar.http).await;
    let get =
        async |proxy: &FrontProxy, id: &str| answers(proxy.port, &[format!("GET {id}")]).await[0];
    eventually("it serves", async || get(&proxy, "/products/42").await == (200, true)).await;

    let requests = requests();
    let guarded = answers(proxy.port, &requests).await;
    let body = format!("{{\"name\": \"{}\", \"price_cents\": 1}}", "x".repeat(100_000));
    let post = format!(
        "POST /products HTTP/1.1\r\nHost: shop\r\nConnection: close\r\nContent-Type: application/json\r\n\
         Content-Length: {}\r\n\r\n{body}",
        body.len(),
    );
    assert_eq!(status(&exchange(proxy.port, post.as_bytes()).await), 201);
    assert_eq!(get(&proxy, "/users/hermit").await, (403, true));
    // The proxy may have limits of its own, but the sidecar's must not show.
    let many_headers = "A: b\r\n".repeat(110);
    assert_eq!(status(&send(proxy.port, "GET /products/42", &many_headers).await), 200);

    let signal = |signal| {
        Command::new("kill").args([signal, &*sidecar.process.id().to_string()]).status().unwrap()
    };
    signal("-STOP");
    let frozen = [get(&proxy, "/products/42").await, get(&proxy, "/products/43").await];
    signal("-CONT");
    assert_eq!(frozen, [(200, true), (404, true)]);
    eventually("it refuses again", async || get(&proxy, "/products/43").await == (404, false))
        .await;

    assert!(sidecar.process.stop("TERM"));
    let unguarded = answers(proxy.port, &requests).await;
    assert_eq!(status(&exchange(proxy.port, post.as_bytes()).await), 201);
    let direct = answers(shop.port, &requests).await;
    for (at, request) in requests.iter().enumerate() {
        assert_eq!(unguarded[at], (guarded[at].0, true), "{request}");
        // A proxy may tidy a path, but then the sidecar judges the tidy one.
        let is_untidy = request.contains(['#', '.']) || request.contains("//");
        assert!(guarded[at].1 || direct[at].0 == 404 || is_untidy, "{request} was refused");
    }
    let count = |answer| guarded.iter().filter(|own| **own == answer).count();
    println!(
        "{name}: {} requests, {} found, {} refused",
        requests.len(),
        count((200, true)),
        count((404, false))
    );
    assert!(requests.len() > 700 && count((200, true)) > 100 && count((404, false)) > 30);

    let proxy = FrontProxy::start(name, shop.port, marking.http).await;
    eventually("it serves", async || get(&proxy, "/users/alice").await == (200, true)).await;
    assert!(!proxy.log().contains("would-refuse"));
    assert_eq!(get(&proxy, "/users/bob").await, (404, true));
    eventually("the access log has the mark", async || {
        proxy.log().lines().any(|line| line.contains("would-refuse") && line.contains("/users/bob"))
    })
    .await;
}

#[tokio::test]
#[ignore = "it needs nginx"]
async fn nginx() {
    only_the_applications_404s_are_refused("nginx").await;
}

#[tokio::test]
#[ignore = "it needs caddy"]
async fn caddy() {
    only_the_applications_404s_are_refused("caddy").await;
}

#[tokio::test]
#[ignore = "it needs traefik"]
async fn traefik() {
    only_the_applications_404s_are_refused("traefik").await;
}
