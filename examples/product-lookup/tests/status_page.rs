//! The status page, in headless Chromium. `.ci/run` runs this; `scripts/test` needs no browser.
#![allow(clippy::unwrap_used)]

use std::{env, process::Command};

use axum::{
    Router,
    middleware::{Next, from_fn},
};
use bloom_guard::{BestEffortFeed, Gate, GateBuilder, admin_router};
use futures_util::stream;
use test_servers::eventually;
use tokio::net::TcpListener;

/// The page after three seconds. `CHROMIUM` names another program.
async fn render(router: Router, path: &str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}{path}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, router).into_future());

    let profile = tempfile::tempdir().unwrap();
    let mut chromium = Command::new(env::var("CHROMIUM").unwrap_or("chromium".into()));
    chromium
        .args(["--headless", "--no-sandbox", "--disable-gpu", "--no-proxy-server"])
        .arg("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        .arg(format!("--user-data-dir={}", profile.path().display()))
        .args(["--timeout=60000", "--virtual-time-budget=3000", "--dump-dom", &url]);
    let output = tokio::task::spawn_blocking(move || chromium.output()).await.unwrap();
    let page = String::from_utf8(output.expect("Chromium did not start").stdout).unwrap();
    page.split("<script>\n").next().unwrap().into()
}

fn gate_over(name: &str, keys: Vec<Result<i64, &'static str>>) -> GateBuilder<i64> {
    Gate::builder(BestEffortFeed::new(name, move || stream::iter(keys.clone())))
}

#[tokio::test]
async fn it_shows_the_gate_the_fill_and_where_requests_end() {
    let gate = gate_over("orders", (1..=2_500).map(Ok).collect()).start().await.unwrap();
    gate.ready().await;
    let refuse_one_first = {
        let gate = gate.clone();
        move |request, next: Next| {
            let gate = gate.clone();
            async move {
                let _ = gate.check(&-1).await;
                next.run(request).await
            }
        }
    };
    let page = render(admin_router(&gate).layer(from_fn(refuse_one_first)), "/").await;
    for part in [
        "The gate is closed",
        "<dd>2,500</dd>",
        r#"value="0.25""#,
        "gate</dt><dd>1/s",
        "cache</dt><dd>0/s",
    ] {
        assert!(page.contains(part), "{part} in {page}");
    }
}

#[tokio::test]
async fn names_and_errors_stay_text_also_on_a_nested_router() {
    let gate = gate_over("<img src=x>", vec![Err("<b>no</b>")]).start().await.unwrap();
    eventually("the build has failed", async || gate.status().build_error().is_some()).await;
    let page = render(Router::new().nest("/guard", admin_router(&gate)), "/guard").await;
    for part in ["The gate is open", "&lt;img src=x&gt;", "&lt;b&gt;no"] {
        assert!(page.contains(part), "{part} in {page}");
    }
}
