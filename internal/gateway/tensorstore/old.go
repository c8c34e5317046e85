package tensorstore

import (
	"bytes"
	"context"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/remotedram/remotedram/client"
)

// Before 0.1.74, TensorStore kept its flags in a generation's last byte, and changed them before it sent
// the generation back as a condition. Such a condition never holds, so it would try again for ever.
// Its requests name no version, but that change gives it away.
const oldBaseFlag, oldNoValueFlag, oldDirtyFlags = 0x01, 0x04, 0x12

var errTooOld = status.Error(codes.FailedPrecondition, "this TensorStore is too old for remotedram; upgrade it to 0.1.74 or later")

// refuseOld is for a condition that has failed. It returns an error if that is an old client's form of the key's generation.
func refuseOld(ctx context.Context, c *client.Client, key, condition []byte) error {
	if bytes.Equal(condition, []byte{oldBaseFlag | oldNoValueFlag}) {
		return errTooOld
	} else if len(condition) == 0 || !bytes.Equal(asOldCondition(condition), condition) {
		return nil
	}
	info, _ := c.Stat(ctx, string(key)) // without a generation, nothing matches below
	current := encodeGeneration(info.Generation)
	// No earlier generation of the key can match, since two never differ only in these flags.
	if !bytes.Equal(current, condition) && bytes.Equal(asOldCondition(current), condition) {
		return errTooOld
	}
	return nil
}

// asOldCondition cuts a generation after its last byte with the base flag, and clears that byte's dirty flags.
func asOldCondition(generation []byte) []byte {
	for end := len(generation); end > 0; end-- {
		if last := generation[end-1]; last&oldBaseFlag != 0 {
			return append(bytes.Clone(generation[:end-1]), last&^oldDirtyFlags)
		}
	}
	return nil
}
