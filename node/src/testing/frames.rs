//! Reading a frame as a peer does, for the fuzz target.

use bytes::Bytes;
use partita_engine::Matrix;
use partita_transport::FrameReader;

use crate::{
    Result,
    protocol::{
        Description, Envelope, Forward, Loading, Mail, Message, Offer, Output, Purpose, RankInfo,
        Work, malformed,
    },
};

/// Reads the next frame as one of five kinds, and decodes all that it carries.
pub async fn read_frame(reader: &mut FrameReader, kind: u8) -> Result<()> {
    match kind % 5 {
        0 => drop(reader.expect::<Purpose>().await?),
        1 => drop(reader.expect::<RankInfo>().await?),
        2 => drop(reader.expect::<Loading>().await?),
        3 => {
            let (offer, payload) = reader.expect::<Offer>().await?;
            assemble(offer.description, payload)?;
        }
        _ => {
            let (envelope, payload) = reader.expect::<Envelope>().await?;
            decode(envelope.with_payload(payload)?.message)?;
        }
    }
    Ok(())
}

fn assemble(description: Description, mut payload: Bytes) -> Result<()> {
    let mut matrices = Vec::new();
    for shape in description.shapes() {
        if shape.bytes() > payload.len() {
            return Err(malformed("a matrix is missing"));
        }
        let bytes = payload.split_to(shape.bytes());
        matrices.push(Matrix::from_bytes(
            shape.format,
            shape.rows,
            shape.columns,
            bytes,
        )?);
    }
    description.assemble(matrices).map(drop)
}

fn decode(message: Message) -> Result<()> {
    match message {
        Message::Compute(_, Work::Partial { rows, routes, .. }) => {
            rows.decode().and(routes.decode()).map(drop)
        }
        Message::Forward(Forward { rows, .. })
        | Message::Compute(_, Work::Logits { rows, .. })
        | Message::Mail(_, Mail::Rows(rows, _)) => rows.decode().map(drop),
        Message::Mail(_, Mail::Output(Output { hidden, logits }, _)) => {
            (hidden.into_iter().chain(logits)).try_for_each(|rows| rows.decode().map(drop))
        }
        Message::Mail(_, Mail::Partial(partial, _)) => partial.decode().map(drop),
        Message::Mail(_, Mail::Routes(routes)) => routes.decode().map(drop),
        Message::Mail(_, Mail::Routed(partial, routes, _)) => {
            partial.decode().and(routes.decode()).map(drop)
        }
        _ => Ok(()),
    }
}
