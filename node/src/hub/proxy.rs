//! Which proxy the hub is reached through.

use ureq::Proxy;

use super::HubError;

/// A variable that names no proxy, and what is wrong with it.
#[derive(Clone, Debug)]
pub(super) struct BadProxy(&'static str, String);

impl From<BadProxy> for HubError {
    fn from(BadProxy(variable, problem): BadProxy) -> Self {
        Self::Proxy { variable, problem }
    }
}

/// The variable for the endpoint's own scheme comes first, as in curl. ureq would start with
/// `ALL_PROXY`.
pub(super) fn choose(
    endpoint: &str,
    variable: impl Fn(&'static str) -> Option<String>,
) -> Result<Option<Proxy>, BadProxy> {
    let [https, http] = [["https_proxy", "HTTPS_PROXY"], ["http_proxy", "HTTP_PROXY"]];
    let all = ["all_proxy", "ALL_PROXY"];
    // A plain mirror may redirect to an encrypted one.
    let order = if endpoint.starts_with("http:") {
        [http, https, all]
    } else {
        [https, all, http]
    };
    let set = |name| Some((name, variable(name)?));
    let Some((name, address)) = order.into_iter().flatten().find_map(set) else {
        return Ok(None);
    };
    let exempt = variable("no_proxy").or_else(|| variable("NO_PROXY"));
    let proxy = with_exemptions(&address, &exempt.unwrap_or_default());
    proxy
        .map(Some)
        .map_err(|problem| BadProxy(name, problem.to_string()))
}

fn with_exemptions(address: &str, exempt: &str) -> Result<Proxy, ureq::Error> {
    let plain = Proxy::new(address)?;
    let mut proxy = Proxy::builder(plain.protocol())
        .host(plain.host())
        .port(plain.port());
    if let Some(username) = plain.username() {
        proxy = proxy.username(username);
    }
    if let Some(password) = plain.password() {
        proxy = proxy.password(password);
    }
    for host in exempt
        .split(',')
        .map(str::trim)
        .filter(|host| !host.is_empty())
    {
        // A name covers the names below it.
        proxy = proxy.no_proxy(host).no_proxy(&format!(".{host}"));
    }
    proxy.build()
}
