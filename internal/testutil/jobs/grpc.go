package jobs

import (
	"errors"
	"io"

	"google.golang.org/grpc"
)

// wantStreamed checks that each of the job's first count keys has the value with its number. read opens a gRPC stream for a key,
// and partOf returns the bytes of the value that one of its messages has.
func wantStreamed[Message any](r *run, count int, read func(key []byte) (grpc.ServerStreamingClient[Message], error),
	partOf func(*Message) []byte,
) error {
	for i := range count {
		answers, err := receiveAll(read([]byte(r.key(i))))
		var got []byte
		for _, answer := range answers {
			got = append(got, partOf(answer)...)
		}
		if err := errors.Join(err, r.wantValue(r.key(i), got, i)); err != nil {
			return err
		}
	}
	return nil
}

// receiveAll takes the results of a call that opens a stream, and returns the stream's messages.
func receiveAll[Message any](stream grpc.ServerStreamingClient[Message], err error) (messages []*Message, _ error) {
	for err == nil {
		var message *Message
		message, err = stream.Recv()
		if err == nil {
			messages = append(messages, message)
		}
	}
	if errors.Is(err, io.EOF) {
		return messages, nil
	}
	return nil, err
}
