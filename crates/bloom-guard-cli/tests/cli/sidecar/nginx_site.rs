//! A site with settings of its own answers the same with the nginx recipe as without it.

use axum::{Router, http::HeaderMap, response::IntoResponse, routing::get};
use test_servers::{FrontProxy, PythonShop, free_port};
use tokio::net::{TcpListener, TcpSocket};

use super::*;

/// A page for its visitor alone, or with a large cookie.
async fn page(headers: HeaderMap) -> impl IntoResponse {
    let visitor = headers.get("x-visitor").map_or("", |name| name.to_str().unwrap());
    let own = match visitor {
        "" => ("x-plain", "yes".to_owned()),
        "large" => ("set-cookie", format!("a={}", "x".repeat(6000))),
        _ => ("x-accel-expires", "0".to_owned()),
    };
    ([own], format!("the page of {visitor}"))
}

/// The answers to clients at several addresses, without the lines that vary.
async fn answers(port: u16) -> Vec<String> {
    let cookie = format!("X-Visitor: cook\r\nCookie: a={}\r\n", "x".repeat(10_000));
    let visitors =
        ["X-Visitor: alice\r\n", "X-Visitor: bob\r\n", &cookie, "X-Visitor: large\r\n", "", ""];
    let mut answers = Vec::new();
    for (number, headers) in (2..).zip(visitors) {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, number], 0).into()).unwrap();
        let mut stream = socket.connect(([127, 0, 0, 1], port).into()).await.unwrap();
        let request = format!("GET /products/42 HTTP/1.0\r\nHost: shop\r\n{headers}\r\n");
        stream.write_all(request.as_bytes()).await.unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).await.unwrap();
        let varies = |line: &str| {
            ["date:", "expires:"].iter().any(|name| line.to_lowercase().starts_with(name))
        };
        answers.push(answer.lines().filter(|line| !varies(line)).collect::<Vec<_>>().join("\n"));
    }
    answers
}

#[tokio::test]
#[ignore = "it needs nginx"]
#[cfg_attr(not(target_os = "linux"), ignore = "it sends from several loopback addresses")]
async fn the_recipe_changes_no_answer_of_a_site_with_settings_of_its_own() {
    let postgres = shop_database().await;
    let sidecar = sidecar(&postgres, PythonShop::GUARDS, &[]).await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (up, down) = (listener.local_addr().unwrap().port(), free_port());
    tokio::spawn(axum::serve(listener, Router::new().fallback(get(page))).into_future());

    let cache = "proxy_cache_path DIR keys_zone=pages:1m; proxy_cache_valid any 1m;";
    let buffers = "large_client_header_buffers 4 32k; proxy_buffer_size 16k; proxy_buffers 4 16k;";
    // What the site has in `http {}`, what in its `server {}`, and its application.
    for (in_http, in_server, application) in [
        (cache, "proxy_cache pages;", up),
        (&format!("{cache} proxy_cache pages; proxy_cache_key $host$request_uri;"), "", up),
        ("deny 127.0.0.1; deny 127.0.0.3; allow 127.0.0.0/8; deny all;", "", up),
        ("auth_basic closed; auth_basic_user_file /nowhere;", "auth_basic off;", up),
        ("limit_req_zone $binary_remote_addr zone=each:1m rate=1r/m; limit_req zone=each;", "", up),
        ("limit_conn_zone $host zone=all:1m; limit_conn all 1;", "", up),
        ("add_header X-Frame-Options deny; expires 1h; proxy_cookie_flags ~ secure;", "", up),
        ("", buffers, up),
        ("", "error_page 502 =503 /down; location = /down { return 200 sorry; }", down),
    ] {
        let mut seen = Vec::new();
        for upstream in ["http://application;", "http://guarded;"] {
            let dir = tempfile::tempdir().unwrap();
            let in_http = in_http.replace("DIR", dir.path().to_str().unwrap());
            let edit = |recipe: String| {
                (recipe.replace("http://guarded;", upstream))
                    .replace("listen 8080;", &format!("listen 8080; {in_server}"))
                    .replace("    # 2.", &format!("{in_http}\n# 2."))
            };
            let site = FrontProxy::start_with("nginx", application, sidecar.http, edit).await;
            seen.push(answers(site.port).await);
        }
        assert_eq!(seen[1], seen[0], "with {in_http} {in_server}");
        assert!(application == down || seen[0][0].ends_with("the page of alice"), "{seen:?}");
    }
}

/// Under systemd, standard output is a socket, which nginx can't open by name.
#[test]
fn the_recipe_logs_to_a_file() {
    assert!(!include_str!("../../../../../deploy/proxies/nginx.conf").contains("/dev/std"));
}
