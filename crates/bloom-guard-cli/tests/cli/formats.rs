//! The formats of logs and tables that the replay reads.

use std::{
    io::Write,
    process::{Command, Stdio},
};

use flate2::{Compression, write::GzEncoder};
use serde_json::json;

use crate::{
    bloom_guard,
    recorded::replay,
    shop::{Flaw, Shop},
};

/// Each has a GET of `/items/7?q=a` that succeeded.
const LOGS: [&str; 11] = [
    r#"shop.example:80 192.0.2.1 - - [03/Mar/2026:09:00:01 +0000] "GET /items/7?q=a HTTP/1.1" 200 4"#,
    r#""192.0.2.1, 192.0.2.2" - "" [03/Mar/2026:09:00:01 +0000] "GET /items/7?q=a HTTP/2.0" 200 4 "-" "a,b""#,
    r#"192.0.2.1 - - [03/Mar/2026:09:00:01 +0000] "GET /items/7?q=a" 200 4"#,
    r#"web-1  | 192.0.2.1 - - [03/Mar/2026:09:00:01 +0000] "GET /items/7?q=a HTTP/1.1" 304 0"#,
    r#"{"remote_addr":"192.0.2.1","request":"GET /items/7?q=a HTTP/1.1","uri":"/items/7","status":"200"}"#,
    r#"{ "request_method": "GET", "uri": "/items/7", "args": "q=a", "status": 200 }"#,
    r#"{"logger":"http.log.access","request":{"method":"GET","uri":"/items/7?q=a"},"status":200}"#,
    "2026/03/03 09:00:01\tINFO\thandled request\t{\"request\": {\"method\": \"GET\", \"uri\": \"/items/7?q=a\"}, \"status\": 200}",
    r#"{"DownstreamStatus":200,"OriginStatus":0,"RequestMethod":"GET","RequestPath":"/items/7?q=a"}"#,
    r#"h2 2026-03-03T09:00:01.1Z app/lb/1 192.0.2.1:28 10.0.0.1:80 0.0 0.1 0.0 200 200 34 366 "GET https://shop.example:443/items/7?q=a HTTP/2.0" "curl" - - arn "Root=1" "-" "-" 404 2026-03-03T09:00:01Z "forward""#,
    r#"2026-03-03T09:00:01.1Z lb 192.0.2.1:28 10.0.0.1:80 0.0 0.1 0.0 200 200 0 29 "GET http://shop.example:80/items/7?q=a HTTP/1.1" "curl" - -"#,
];

/// Each has the ids 7 and 8.
const TABLES: [&str; 15] = [
    "id\n7\n8\n",
    "Product number\n7.0\n8.0\n",
    "7,\n8,\n,\n",
    "name,id\n\"Lamp, \"\"tall\"\"\",7\n\"Desk\n9,9\",8\n",
    "sep=;\nID;price\n7;9,99\n8;1,50\n",
    "\tid\n0\t7\n1\t8\n",
    " id \n----\n  7\n  8\n(2 rows)\n",
    " number \n--------\n      7\n      8\n(2 Zeilen)\n",
    " id |  name  \n----+--------\n  7 | \"Lamp\n  8 | \n(2 rows)\n",
    "id|name\n7|Lamp\n8|Desk\n(2 rows)\n",
    "+----+------+\n| id | name |\n+----+------+\n|  7 | Lamp |\n|  8 | Desk |\n+----+------+\n2 rows in set (0.00 sec)\n",
    "id,name\n7,Lamp\n,Chair\n8,Desk\n",
    "id,text\n7,\"Lamp\n#sale\"\n8,plain\n7,\"x\"\n",
    "Export of March,,\n,,\nid,name,note\n7,Lamp,\n8,Desk,\n",
    "sku|id|stock\nA|7|5\n|8|3\n",
];

const REAL: &str = "--rate 200 --duration 200ms --real-share 100% --real";

fn distinct(mut requests: Vec<String>) -> Vec<String> {
    requests.sort();
    requests.dedup();
    requests
}

#[test]
fn each_kind_of_log_gives_its_method_path_and_status() {
    let shop = Shop::open(Flaw::None);
    for log in LOGS {
        let other = log.replace("GET", "DELETE");
        let failed = log.replace("200", "404").replace("304", "404").replace("/7", "/900");
        let report = replay(&shop, "--json --recorded", [log, &other, &failed].join("\n")).report();
        assert_eq!(shop.received(), ["GET /items/7?q=a", "GET /items/900?q=a"], "{log}");
        let counts = [
            &report["real"]["requests"],
            &report["file"]["other_methods"],
            &report["file"]["unreadable"],
        ];
        assert_eq!(counts, [1, 1, 0], "{log}");
    }
    replay(&shop, "--recorded", LOGS[0].replace("q=a", "q=red lamp")).assert(0, &[]);
    assert_eq!(shop.received(), ["GET /items/7?q=red%20lamp"]);
}

#[test]
fn each_kind_of_table_gives_its_ids() {
    let shop = Shop::open(Flaw::None);
    for table in TABLES {
        for arguments in ["--recorded", REAL] {
            replay(&shop, arguments, table).assert(0, &[]);
            assert_eq!(distinct(shop.received()), ["GET /items/7", "GET /items/8"], "{table}");
        }
    }
    replay(&shop, REAL, TABLES[11]).assert(0, &["line 3", "has nothing in that column"]);
    replay(&shop, "--recorded", "id,stock\n7,1\n8,2\nTotal,3\n")
        .assert(0, &["line 4", "not like the others"]);
    replay(&shop, REAL, "id,name\n7,\"Lamp\n8,Desk\n").assert(2, &["line 2 has a quote"]);
}

#[test]
fn a_table_of_paths_is_told_from_paths_with_commas() {
    let shop = Shop::open(Flaw::None);
    let table = "time,method,url,status\n1,GET,http://a/items/7,200\n2,PUT,/items/8,200\n3,GET,/items/900,404";
    let report = replay(&shop, "--json --recorded", table).report();
    assert_eq!(shop.received(), ["GET /items/7", "GET /items/900"]);
    assert_eq!(report["real"]["statuses"], json!({ "200": 1 }));

    for (list, sent) in [
        ("1,/items/7\n2,/items/8", ["GET /items/7", "GET /items/8"]),
        ("/items?ids=1,2\n/items?ids=3,4", ["GET /items?ids=1,2", "GET /items?ids=3,4"]),
        ("/items?ids=1,200\n/items/8", ["GET /items?ids=1,200", "GET /items/8"]),
        ("\"/map/1,2\"\n\"/map/3,4\"", ["GET /map/1,2", "GET /map/3,4"]),
    ] {
        replay(&shop, "--recorded", list).assert(0, &[]);
        assert_eq!(shop.received(), sent);
    }
    replay(&shop, "--recorded", "/map/101,102\n/map/103,104").assert(2, &["put it in quotes"]);
}

#[test]
fn any_other_log_is_refused_as_a_format_that_it_does_not_know() {
    let shop = Shop::open(Flaw::None);
    let files: [&[u8]; 6] = [
        b"#Version: 1.0\n#Fields: date cs-method cs-uri-stem cs(User-Agent)\n2026-03-03 GET /items/7 A+(B;+C)\n",
        b"#Fields: date cs-method cs-uri-stem sc-status\n2026-03-03\tGET\t/items/7\t200\n",
        b"lb haproxy[14]: 192.0.2.1:33 [03/Mar/2026:09:00:01.6] in out/a 1/0/3/6/9 200 27 - - ---- 1/1/1/1/0 0/0 {a|b} \"GET /items/7 HTTP/1.1\"\n",
        b"192.0.2.1:33 [03/Mar/2026:09:00:01.6] in out/a 1/0/3/6/9 200 27 - - ---- 1/1/1/1/0 0/0 \"GET /items/7 HTTP/1.1\"\n",
        b"BZh91AY&SY\x9c\x85\x8e\xbb\x00\x00\x02,\x80\x00\x10;\x00\n\xc0,\x20",
        b"\x28\xb5\x2f\xfd\x04\x58\x11\x00\x007\n\x9d",
    ];
    for file in files {
        replay(&shop, "--recorded", file).assert(2, &["a format that the replay does not know"]);
    }
    assert_eq!(shop.received(), [""; 0]);
}

#[test]
fn a_column_that_is_not_obvious_is_asked_for() {
    let shop = Shop::open(Flaw::None);
    let orders = "id,item_id\n1,7\n2,7\n";
    let columns = r#"1 "id" (as in "1"), 2 "item_id" (as in "7")"#;
    replay(&shop, REAL, orders).assert(2, &[columns, "--real-column NAME|NUMBER"]);
    replay(&shop, "--recorded", "7|p7\n8|p8\n")
        .assert(2, &[r#"2 (as in "p7")"#, "--recorded-column"]);
    let photos = "item_id,photo\n7,https://a/b.jpg\n";
    replay(&shop, REAL, photos).assert(2, &["--real-column"]);
    replay(&shop, "--recorded", "id,path\n1,/items/7\n2,*\n3,/items/8\n")
        .assert(2, &["--recorded-column"]);
    replay(&shop, &format!("--real-column 3 {REAL}"), orders).assert(2, &["no column", columns]);
    assert_eq!(shop.received(), [""; 0]);

    for (column, table) in [("Item_Id", orders), ("2", orders), ("1", "7|p7\n")] {
        replay(&shop, &format!("--real-column {column} {REAL}"), table).assert(0, &[]);
        assert_eq!(distinct(shop.received()), ["GET /items/7"]);
    }
}

#[test]
fn text_ids_are_not_taken_for_headers_paths_or_columns() {
    let shop = Shop::open(Flaw::None);
    for (list, sent) in [
        ("order_id\nORD-1\nORD-2\n", ["ORD-1", "ORD-2"]),
        ("auth0|5f\ngoogle|12\n", ["auth0%7C5f", "google%7C12"]),
        ("/w==\nAA==\n", ["%2Fw%3D%3D", "AA%3D%3D"]),
    ] {
        replay(&shop, REAL, list).assert(1, &["no real id got a 2xx"]);
        assert_eq!(distinct(shop.received()), sent.map(|id| format!("GET /items/{id}")));
    }
    replay(&shop, "--recorded", "7\nitems/8\n")
        .assert(0, &["has no path that begins with /", "add --real"]);
    assert_eq!(shop.received(), ["GET /items/7"]);
}

#[test]
fn gzip_and_standard_input_reach_every_target() {
    let (a, b) = (Shop::open(Flaw::None), Shop::open(Flaw::None));
    let gzip = |text: &str| {
        let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
        encoder.write_all(text.as_bytes()).unwrap();
        encoder.finish().unwrap()
    };
    let joined = [gzip("7\n"), gzip("8\n")].concat();
    for targets in [vec![&a], vec![&a, &b]] {
        let mut command = Command::new(env!("CARGO_BIN_EXE_bloom-guard"));
        command.args(["replay", "--recorded", "-"]).args(targets.iter().map(|shop| shop.url()));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(&joined).unwrap();
        assert!(child.wait().unwrap().success());
        for shop in targets {
            assert_eq!(distinct(shop.received()), ["GET /items/7", "GET /items/8"]);
        }
    }
    replay(&a, "--recorded", &joined[..joined.len() - 5]).assert(2, &["can't be read"]);
}

#[test]
fn a_password_that_breaks_its_url_gets_a_hint_and_is_not_printed() {
    for scheme in ["postgres", "mysql"] {
        for password in ["hunter#secret", "hunter/secret", "12/secret", "#secret", "12?secret"] {
            let url = format!("{scheme}://localhost:{password}@127.0.0.1:1/shop");
            let run = bloom_guard(&format!("doctor --table items --key id --database-url {url}"));
            run.assert(2, &["percent-encode"]);
            assert!(!run.err.contains("secret") && !run.err.contains("hunter"), "{run:?}");
        }
    }
}
