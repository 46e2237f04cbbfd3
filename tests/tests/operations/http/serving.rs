//! A port of its own, or a place in the user's router.

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use karafka_core::http::Http;
use karafka_tests::eventually;

use super::support::{Service, TOKEN, mount, orders, request, shop};

#[test]
fn the_default_is_loopback_with_commands_off() {
    assert_eq!(format!("{:?}", Http::new()), "Http { address: 127.0.0.1:8080, commands: false, .. }");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_port_is_held_until_its_server_is_dropped() {
    let (_broker, app) = shop(1);
    let Service { running, server } = Service::start(app.route(orders())).await;
    let address = server.address();
    let serve = || Http::new().address(address).serve(running.handle());
    let error = serve().await.unwrap_err().to_string();
    assert!(error.contains(&address.to_string()) && error.contains("choose another port"), "{error}");

    drop(server);
    let _server = eventually("the port to be free", async || serve().await.ok()).await;
    assert_eq!(request("GET", &format!("http://{address}/livez"), None).await.status, 200);
    running.stop().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn it_is_merged_or_nested_and_leaves_the_users_routes_alone() {
    let (_broker, app) = shop(1);
    let service = Service::start(app.route(orders())).await;
    service.reaches(0, "idle").await;
    let ours = || Http::new().token(TOKEN).router(service.running.handle());
    let users = Router::new().route("/hello", get(async || "hello")).fallback(async || StatusCode::IM_A_TEAPOT);
    let site = mount(users.merge(ours()).nest("/tenants/{id}/kafka", ours()).nest_service("/ops", ours())).await;

    for prefix in ["", "/tenants/7/kafka", "/ops"] {
        assert!(request("GET", &format!("{site}{prefix}"), None).await.text.contains("<title>Karafka"));
        assert_eq!(request("GET", &format!("{site}{prefix}/readyz"), None).await.status, 200);
        let retry = format!("{site}{prefix}/partitions/orders/0/retry");
        assert_eq!(request("POST", &retry, Some(&format!("Bearer {TOKEN}"))).await.status, 200);
    }
    assert!(request("GET", &format!("{site}/ops/"), None).await.text.contains("<title>Karafka"));
    for (path, status) in [("/hello", 200), ("/missing", 418)] {
        let answer = request("GET", &format!("{site}{path}"), None).await;
        assert!(answer.status == status && !answer.headers.contains_key("content-security-policy"), "{answer:?}");
    }
    service.stop().await;
}
