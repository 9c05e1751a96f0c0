import java.nio.file.*;
import loci.formats.*;
import loci.formats.in.OMETiffReader;
import loci.formats.meta.IMetadata;
import ome.units.UNITS;

/** Prints what Bio-Formats sees in an OME-TIFF, and saves the last plane's last rows of each level. */
public class Describe {
    public static void main(String[] files) throws Exception {
        IFormatReader reader = new OMETiffReader();
        IMetadata metadata = MetadataTools.createOMEXMLMetadata();
        reader.setMetadataStore(metadata);
        reader.setFlattenedResolutions(false);
        reader.setId(files[0]);
        System.out.println(String.join(" ", "seen", "" + reader.isRGB(), "" + reader.getSizeZ(), "" + reader.getSizeC(),
            "" + metadata.getPixelsPhysicalSizeX(0).value(UNITS.MICROMETER),
            "" + metadata.getPixelsPhysicalSizeZ(0).value(UNITS.MICROMETER), "" + reader.getResolutionCount()));
        for (int level = 0; level < reader.getResolutionCount(); level++) {
            reader.setResolution(level);
            byte[] rows = reader.openBytes(reader.getImageCount() - 1, 0, reader.getSizeY() - 8, reader.getSizeX(), 8);
            Files.write(Path.of(files[0] + "." + level), rows);
        }
    }
}
