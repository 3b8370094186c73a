//! The `testing` feature, as a service's own tests use it.

use futures::StreamExt;
use partita::{Builder, Chat, Completion, Event, Message, Request, Sampling, testing::tiny_model};

fn request() -> Request {
    let chat = Chat::new([Message::user("Grüße")]);
    let mut request = Request::new(chat)
        .max_tokens(20)
        .sampling(Sampling::greedy());
    (request.logprobs, request.ignore_stop_tokens) = (Some(0), true);
    request
}

async fn answer(builder: Builder) -> Completion {
    builder
        .start()
        .await
        .unwrap()
        .generate(request())
        .await
        .unwrap()
        .complete()
        .await
        .unwrap()
}

#[tokio::test]
async fn tokens_are_bytes_and_chats_have_a_template() {
    let coordinator = tiny_model().start().await.unwrap();
    let bytes: Vec<u32> = "Grüße\n".bytes().map(u32::from).collect();
    assert_eq!(coordinator.tokenize("Grüße\n").await.unwrap(), bytes);
    assert_eq!(coordinator.tokenizer().unwrap().decode(&bytes), "Grüße\n");
    let chat = coordinator
        .tokenize(Chat::new([Message::user("<|end|>")]))
        .await
        .unwrap();
    assert_eq!(
        chat.iter().filter(|&&id| id >= 256).collect::<Vec<_>>(),
        [&257, &256, &257]
    );
}

#[tokio::test]
async fn a_scripted_loss_of_any_rank_leaves_the_answer_as_it_was() {
    let alone = answer(tiny_model()).await;
    for rank in 0..3 {
        let coordinator = tiny_model()
            .ranks(3)
            .lose_rank(rank, 5)
            .start()
            .await
            .unwrap();
        let mut events = coordinator.events();
        let survived = coordinator
            .generate(request())
            .await
            .unwrap()
            .complete()
            .await
            .unwrap();
        assert_eq!(survived.text, alone.text);
        for (ours, theirs) in survived.tokens.iter().zip(&alone.tokens) {
            assert!((ours.logprob.unwrap() - theirs.logprob.unwrap()).abs() < 5e-3);
        }
        let lost = Event::RankLost {
            rank: rank.to_string(),
            cause: "a scripted fault".into(),
        };
        assert_eq!(events.next().await, Some(lost));
        assert!(
            coordinator
                .status()
                .ranks
                .iter()
                .all(|rank| rank.exchanges >= 5)
        );
    }
}
