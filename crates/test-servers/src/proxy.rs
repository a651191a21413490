//! A TCP proxy that fails on request.

use std::io;

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::watch,
    task::{AbortHandle, JoinSet},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flow {
    Open,
    /// Connections are accepted, and their bytes are held back until it opens again.
    Stalled,
    /// Connections are closed, the existing ones too.
    Refused,
}

#[derive(Clone, Copy)]
struct State {
    flow: Flow,
    target: u16,
    cuts: u32,
    silencings: u32,
    /// A connection is closed once the server has sent it this much.
    reply_limit: usize,
}

pub struct Proxy {
    state: watch::Sender<State>,
    listener: AbortHandle,
    pub port: u16,
}

impl Proxy {
    pub async fn to(target: u16) -> Self {
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let port = socket.local_addr().unwrap().port();
        let (state, states) = watch::channel(State {
            flow: Flow::Open,
            target,
            cuts: 0,
            silencings: 0,
            reply_limit: usize::MAX,
        });
        let accept = async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = socket.accept().await {
                connections.spawn(relay(client, states.clone()));
                while connections.try_join_next().is_some() {}
            }
        };
        Self { state, listener: tokio::spawn(accept).abort_handle(), port }
    }

    pub fn set(&self, flow: Flow) {
        self.state.send_modify(|state| state.flow = flow);
    }

    /// Closes the existing connections.
    pub fn cut(&self) {
        self.state.send_modify(|state| state.cuts += 1);
    }

    /// Leaves the existing connections half open: never closed, and never answered again.
    pub fn silence(&self) {
        self.state.send_modify(|state| state.silencings += 1);
    }

    /// Closes the existing connections, and leads new ones to another port.
    pub fn redirect(&self, target: u16) {
        self.state.send_modify(|state| (state.target, state.cuts) = (target, state.cuts + 1));
    }

    pub fn limit_replies(&self, bytes: usize) {
        self.state.send_modify(|state| state.reply_limit = bytes);
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.listener.abort();
    }
}

async fn relay(mut client: TcpStream, mut states: watch::Receiver<State>) -> io::Result<()> {
    let born = *states.borrow();
    let mut server = TcpStream::connect(("127.0.0.1", born.target)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let requests = pump(from_client, to_server, states.clone(), born, false);
    let replies = pump(from_server, to_client, states.clone(), born, true);
    tokio::select! {
        biased;
        _ = states.wait_for(|now| now.flow == Flow::Refused || now.cuts != born.cuts) => Ok(()),
        ended = requests => ended,
        ended = replies => ended,
    }
}

async fn pump(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut states: watch::Receiver<State>,
    born: State,
    is_limited: bool,
) -> io::Result<()> {
    let (mut buffer, mut sent) = (vec![0; 16 << 10], 0);
    loop {
        let len = from.read(&mut buffer).await?;
        let is_open = |now: &State| now.flow == Flow::Open && now.silencings == born.silencings;
        let limit = states.wait_for(is_open).await.map_err(io::Error::other)?.reply_limit;
        sent += len;
        if len == 0 || is_limited && sent > limit {
            return Ok(());
        }
        to.write_all(&buffer[..len]).await?;
    }
}
