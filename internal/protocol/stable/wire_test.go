package stable_test

import (
	_ "embed"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	protobuf "google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/remotedram/remotedram/internal/protocol/stable"
	"github.com/remotedram/remotedram/kvstore"
	"github.com/remotedram/remotedram/proto"
)

// released has a line for each call, field and value that a release has had. A line is never changed or removed.
//
//go:embed testdata/wire.txt
var released string

// describeService returns a line for each call, field and value of proto/store.proto.
func describeService() (lines []string) {
	add := func(format string, args ...any) { lines = append(lines, fmt.Sprintf(format, args...)) }
	stream := map[bool]string{true: "stream "}
	file := proto.File_proto_store_proto
	methods := file.Services().ByName("Store").Methods()
	for i := range methods.Len() {
		m := methods.Get(i)
		add("%s(%s%s) %s%s", m.FullName(), stream[m.IsStreamingClient()], m.Input().Name(), stream[m.IsStreamingServer()], m.Output().Name())
	}
	for i := range file.Messages().Len() {
		message := file.Messages().Get(i)
		for j := range message.Fields().Len() {
			field := message.Fields().Get(j)
			add("%s = %d: %s", field.FullName(), field.Number(), describeType(field))
		}
		for j := range message.Enums().Len() {
			values := message.Enums().Get(j).Values()
			for k := range values.Len() {
				add("%s = %d", values.Get(k).FullName(), values.Get(k).Number())
			}
		}
	}
	return lines
}

func describeType(field protoreflect.FieldDescriptor) string {
	text := field.Kind().String()
	if field.Message() != nil {
		text = string(field.Message().Name())
	}
	if field.IsList() {
		text = "repeated " + text
	}
	oneof := field.ContainingOneof()
	if oneof != nil {
		text += " in " + string(oneof.Name())
	}
	return text
}

func TestTheServiceOnlyGrows(t *testing.T) {
	before, now := strings.Split(strings.TrimSpace(released), "\n"), describeService()
	for _, line := range before {
		if !slices.Contains(now, line) {
			t.Errorf("clients of an earlier release rely on this, which has changed or is gone: %s", line)
		}
	}
	for _, line := range now {
		if !slices.Contains(before, line) {
			t.Errorf("add this line to testdata/wire.txt: %s", line)
		}
	}
}

func TestEachErrorKeepsItsKind(t *testing.T) {
	found := kvstore.Info{Size: 7, Generation: kvstore.Generation{1}}
	for kind, want := range map[proto.Failure_Kind]error{
		1: kvstore.ErrNotFound, 2: kvstore.ErrConflict, 3: kvstore.ErrOutOfRange, 4: kvstore.ErrTooLarge, 5: kvstore.ErrFull,
		6: kvstore.ErrDenied, 7: kvstore.ErrDataLost, 8: kvstore.ErrUnavailable, 9: kvstore.ErrOutcomeUnknown, 10: errors.ErrUnsupported,
	} {
		encoded := stable.EncodeError(fmt.Errorf("%w: key \xff", want), found)
		info, err := stable.DecodeError(encoded)
		failure := status.Convert(encoded).Details()[0].(*proto.Failure)
		if failure.GetKind() != kind || !errors.Is(err, want) || info.Generation != found.Generation {
			t.Errorf("%v travels as %v, and arrives as %v with %+v", want, failure.GetKind(), err, info)
		}
	}
}

// A caller must not take a later release's new kind for proof that its write was not applied.
func TestAnUnknownKindIsNoAnswer(t *testing.T) {
	later, _ := status.New(codes.Unavailable, "new").WithDetails(&proto.Failure{Kind: 1000})
	for _, failed := range []error{later.Err(), status.Error(codes.NotFound, "from a proxy"), stable.EncodeError(errors.New("odd"), kvstore.Info{})} {
		if _, err := stable.DecodeError(failed); err != nil {
			t.Errorf("%v was decoded as a failure of a known kind", failed)
		}
	}
}

func TestALongPageIsCutBelowTheLimitOfGRPC(t *testing.T) {
	var page kvstore.Page
	for i := range 1000 {
		key := fmt.Sprintf("%0*d", kvstore.MaxKeySize, i)
		page.Entries = append(page.Entries, kvstore.Entry{Key: key, Info: kvstore.Info{Meta: make([]byte, kvstore.MaxMetaSize)}})
	}
	encoded := stable.EncodePage(page)
	cut := stable.DecodePage(encoded)
	size := protobuf.Size(encoded)
	if size >= 4<<20 || cut.Next != page.Entries[len(cut.Entries)].Key {
		t.Errorf("a page of %d bytes has %d entries, and goes on at %q", size, len(cut.Entries), strings.TrimLeft(cut.Next, "0"))
	}
}
