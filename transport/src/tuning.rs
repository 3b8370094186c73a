//! QUIC's settings for a cluster's links. quinn's defaults assume 100 Mbit/s and 100 ms.

use std::{sync::Arc, time::Duration};

use quinn::{
    AckFrequencyConfig, MtuDiscoveryConfig, TransportConfig, VarInt, congestion::CubicConfig,
};

/// Typical of Wi-Fi. It only times the first retransmission.
const INITIAL_ROUND_TRIP: Duration = Duration::from_millis(5);

/// 10 Gbit/s for 6 ms. It is also the most that a channel's unread data can take in memory.
const CHANNEL_WINDOW: u32 = 8 << 20;

/// Weights in transit must leave room for rows.
pub(crate) const LINK_WINDOW: u32 = 3 * CHANNEL_WINDOW;

/// The most that a peer without keys can have waiting in memory, until it is trusted.
const STRANGER_WINDOW: u32 = 64 << 10;

/// One for control, one for exchanges, and some for weights.
const CHANNELS: u32 = 8;

/// Lets a decode step's rows go in one flight from the start.
const INITIAL_CONGESTION_WINDOW: u64 = 256 << 10;

/// quinn hands the kernel ten packets at a time, which together must stay under 64 KiB.
pub(crate) const MAX_PACKET: u16 = 6400;

/// Every path that QUIC supports carries this much.
const SAFE_PACKET: u16 = 1200;

/// `timeout` is how long the peer may be silent. Several keep-alives fit in it, so a lost one
/// does not end the link.
pub(crate) fn transport(timeout: Duration, loopback: bool) -> Arc<TransportConfig> {
    Arc::new(settings(timeout, loopback))
}

/// As [`transport`], for links that anybody may make.
pub(crate) fn public_transport(timeout: Duration, loopback: bool) -> Arc<TransportConfig> {
    let mut config = settings(timeout, loopback);
    config.receive_window(STRANGER_WINDOW.into());
    Arc::new(config)
}

fn settings(timeout: Duration, loopback: bool) -> TransportConfig {
    let mut acknowledgements = AckFrequencyConfig::default();
    // An exchange's reply carries the acknowledgement of its request for free.
    acknowledgements.max_ack_delay(Some(Duration::from_millis(1)));
    acknowledgements.ack_eliciting_threshold(16u32.into());
    let mut discovery = MtuDiscoveryConfig::default();
    discovery.upper_bound(MAX_PACKET);
    let mut congestion = CubicConfig::default();
    congestion.initial_window(INITIAL_CONGESTION_WINDOW);

    let mut config = TransportConfig::default();
    config
        .initial_rtt(INITIAL_ROUND_TRIP)
        .max_idle_timeout(Some(timeout.try_into().unwrap_or(VarInt::MAX.into())))
        .keep_alive_interval(Some(timeout / 5))
        .stream_receive_window(CHANNEL_WINDOW.into())
        .receive_window(LINK_WINDOW.into())
        .send_window(LINK_WINDOW.into())
        .max_concurrent_bidi_streams(CHANNELS.into())
        .max_concurrent_uni_streams(0u32.into())
        .datagram_receive_buffer_size(None)
        .ack_frequency_config(Some(acknowledgements))
        .initial_mtu(if loopback { MAX_PACKET } else { SAFE_PACKET })
        .mtu_discovery_config(Some(discovery))
        .congestion_controller_factory(Arc::new(congestion));
    config
}
