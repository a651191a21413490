//! Input past a limit, and garbage.

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus, seq::IndexedRandom};
use test_servers::{PythonShop, Sidecar, eventually};

use super::*;

#[tokio::test]
async fn what_is_past_a_limit_is_refused_before_it_has_all_come() {
    let postgres = shop_database().await;
    let sidecar = sidecar(&postgres, PythonShop::GUARDS, &[]).await;
    let endless = command("MULTI") + &command("BF.EXISTS products 1").repeat(150_000);
    for (input, cause) in [
        ("*10003\r\n", "at most 10000 items"),
        ("*1\r\n$600000\r\n", "at most 512 KiB"),
        ("*1\r\n$999999999999999999999999", "array of bulk strings"),
        ("*1\r\n$1\r\nlong\r\n", "longer than it says"),
        ("POST / HTTP/1.1\r\n", "this is not HTTP"),
        ("BF.EXISTS users \"a b\"\r\n", "no quotes"),
        (&"a".repeat(70_000), "at most 64 KiB"),
        (&endless, "larger than 4 MiB"),
    ] {
        let answer = exchange(sidecar.resp, input.as_bytes()).await;
        assert!(answer.lines().last().unwrap().contains(cause), "{cause}");
    }
    let most = format!("BF.MEXISTS products{}", " 43".repeat(10_000));
    assert_eq!(replies(&sidecar, &[&most]).await, format!("*10000{}", " :0".repeat(10_000)));

    let large = format!("GET /check HTTP/1.1\r\nCookie: {}", "x".repeat(200_000));
    assert_eq!(status(&exchange(sidecar.http, large.as_bytes()).await), 431);
    assert_eq!(status(&send(sidecar.http, "GET /check", &"A: b\r\n".repeat(101)).await), 431);
}

#[tokio::test]
async fn connections_past_the_limit_are_refused_until_others_end() {
    let postgres = shop_database().await;
    let sidecar = sidecar(&postgres, PythonShop::GUARDS, &[]).await;
    for (port, most, refusal) in
        [(sidecar.resp, 1024, "max number of clients"), (sidecar.http, 4096, "503")]
    {
        let mut held = Vec::new();
        for _ in 0..most {
            held.push(TcpStream::connect(("127.0.0.1", port)).await.unwrap());
        }
        assert!(exchange(port, b"*?\r\n\r\n").await.contains(refusal));
        drop(held);
        eventually("there is room", async || {
            let answer = exchange(port, b"*?\r\n\r\n").await;
            answer.contains("Protocol error") || status(&answer) == 400
        })
        .await;
    }
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "it reads /proc")]
async fn clients_that_each_hold_a_large_transaction_share_one_bound() {
    let postgres = shop_database().await;
    let sidecar = sidecar(&postgres, PythonShop::GUARDS, &[]).await;
    let echo = command(&format!("ECHO {}", "x".repeat(380_000)));
    let (large, mut held) = (command("MULTI") + &echo.repeat(10), Vec::new());
    for _ in 0..150 {
        let mut client = TcpStream::connect(("127.0.0.1", sidecar.resp)).await.unwrap();
        client.write_all(large.as_bytes()).await.ok();
        held.push(client);
    }
    assert_eq!(replies(&sidecar, &["BF.MEXISTS products 42 43"]).await, "*2 :1 :0");
    assert!(peak_kib(&sidecar) < 300 << 10, "{} KiB", peak_kib(&sidecar));
    drop(held);
    let whole = large + &command("DISCARD") + &command("QUIT");
    eventually("there is room again", async || {
        exchange(sidecar.resp, whole.as_bytes()).await.ends_with("+QUEUED\r\n+OK\r\n+OK\r\n")
    })
    .await;
}

#[tokio::test]
async fn idle_clients_leave_file_descriptors_for_the_admin_port_and_the_database() {
    let postgres = shop_database().await;
    Sidecar::install(PROGRAM, PythonShop::GUARDS, &postgres).await;
    let environment = [("DATABASE_URL", &*postgres.url())];
    let sidecar = Sidecar::start_within("-n 1024", PROGRAM, PythonShop::GUARDS, &environment).await;
    until_ready(&sidecar).await;
    let mut idle = Vec::new();
    for port in [sidecar.http, sidecar.resp].repeat(1060) {
        idle.push(TcpStream::connect(("127.0.0.1", port)).await.unwrap());
    }
    assert_eq!(status(&send(sidecar.admin, "GET /ready", "").await), 200);
    send(sidecar.admin, "POST /guards/users/rebuild", "").await;
    eventually("it could open a connection to scan", async || {
        send(sidecar.admin, "GET /guards/users/status", "").await.contains("\"builds\":2")
    })
    .await;
    let log = sidecar.log();
    assert!(log.contains("ulimit -n") && log.contains("connections are refused"), "{log}");
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "it reads /proc")]
async fn garbage_harms_neither_listener_and_memory_stays_bounded() {
    let postgres = shop_database().await;
    let sidecar = sidecar(&postgres, PythonShop::GUARDS, &[]).await;
    let (before, mut rng) = (peak_kib(&sidecar), Xoshiro256PlusPlus::seed_from_u64(15));
    let commands = [
        "HELLO 3 AUTH a b",
        "MULTI",
        "BF.MEXISTS projects 1/a 2/b/c",
        "BF.EXISTS orders x",
        "EXEC",
    ];
    let check = "GET /check HTTP/1.1\r\nX-Forwarded-Method: GET\r\nX-Forwarded-Uri: /orgs/1/projects/a?b\r\n\r\n";
    let samples = [(sidecar.resp, commands.map(command).concat()), (sidecar.http, check.repeat(2))];
    let mut round = || {
        let (port, sample) = samples.choose(&mut rng).unwrap();
        let mut bytes = sample.clone().into_bytes();
        for _ in 0..rng.random_range(1..4) {
            let at = rng.random_range(0..bytes.len());
            match rng.random_range(0..40) {
                0 => drop(bytes.splice(at..at, vec![bytes[at]; 1 << 20])),
                1..10 => drop(bytes.remove(at)),
                10..25 => bytes.insert(at, *b"*$\r\n-9/%\0 ".choose(&mut rng).unwrap()),
                _ => bytes[at] = rng.random(),
            }
        }
        let port = *port;
        async move {
            let mut stream = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            stream.write_all(&bytes).await.ok();
            stream.shutdown().await.ok();
            stream.read_to_end(&mut Vec::new()).await.ok();
        }
    };
    for _ in 0..200 {
        futures_util::future::join_all((0..20).map(|_| round()).collect::<Vec<_>>()).await;
    }
    assert!(!sidecar.log().contains("panicked"), "{}", sidecar.log());
    assert!(peak_kib(&sidecar) - before < 32 << 10, "{before} KiB grew to {}", peak_kib(&sidecar));
    assert_eq!(replies(&sidecar, &["BF.MEXISTS products 42 43"]).await, "*2 :1 :0");
    assert_eq!(status(&super::check(&sidecar, "GET /products/43").await), 404);
}
